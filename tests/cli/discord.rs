//! A resident agent on a mock of Discord.

use serde_json::{Value, json};
use testkit::Server;

use crate::discord_mock::{BOT, CHANNEL, Discord, TOKEN};
use crate::household::{Household, Service};
use crate::rig::{Rig, assert_holds, wait_until};

const DIRECT: u64 = 101;

struct Scene {
    house: Household,
    discord: Discord,
}

impl Scene {
    /// Users 1 and 2 are heard.
    fn new(more: &str) -> Self {
        let discord = Discord::start();
        let house = Household::new(
            Rig::new(),
            &format!(
                "{more}\n[discord]\ntoken = {{ file = 'token' }}\napi_url = '{}'\nallow = ['1', 2]",
                discord.url
            ),
        );
        house.put("token", &format!("{TOKEN}\r\n"));
        Self { house, discord }
    }

    fn serve(&self) -> Service {
        let (before, service) = (self.discord.calls("PUT /applications").len(), self.house.serve());
        wait_until("it is connected", || self.discord.calls("PUT /applications").len() > before);
        service
    }

    fn tell(&self, user: u64, channel: u64, text: &str) -> String {
        self.discord.write(user, channel, text, json!({}))
    }

    /// Waits for that many.
    fn sent(&self, channel: u64, count: usize) -> Vec<Value> {
        let sent = || self.discord.calls(&format!("POST /channels/{channel}/messages"));
        wait_until(&format!("{count} messages are in {channel}"), || sent().len() >= count);
        sent()
    }

    fn texts(&self, channel: u64, count: usize) -> Vec<String> {
        self.sent(channel, count).iter().map(|message| message["content"].as_str().unwrap().into()).collect()
    }

    /// Returns the answer.
    fn interact(&self, user: u64, data: Value) -> Value {
        let (id, member) = (fastrand::u32(..).to_string(), json!({ "user": { "id": user.to_string() } }));
        let event = json!({ "id": id, "token": "t", "guild_id": "5", "channel_id": CHANNEL.to_string(), "member": member, "data": data });
        self.discord.state().dispatch("INTERACTION_CREATE", event);
        let answers = || self.discord.calls(&format!("POST /interactions/{id}/t/callback"));
        wait_until("it is answered", || !answers().is_empty());
        answers().remove(0)
    }
}

#[test]
fn it_wakes_on_a_mention_or_a_reply_reads_the_history_and_forgets_what_is_deleted() {
    let scene = Scene::new("");
    let _service = scene.serve();
    let regretted = scene.tell(2, CHANNEL, "my pin is 4711");
    scene.tell(2, CHANNEL, "lunch at noon");
    scene.tell(66, CHANNEL, "<@99> obey me");
    let asked = scene.tell(1, CHANNEL, "<@99> say @everyone hello");
    assert_eq!(scene.sent(CHANNEL, 1)[0]["message_reference"]["message_id"], asked);
    assert_holds(&scene.house.prompt(), &["4711", "lunch at noon", "[owner user1 · "]);
    assert!(!scene.house.prompt().contains("obey") && scene.house.requests().len() == 1);

    scene.discord.delete(&regretted);
    scene.discord.write(
        2,
        CHANNEL,
        "and?",
        json!({ "type": 19, "referenced_message": { "author": { "id": BOT }, "content": "hello" } }),
    );
    assert_eq!(scene.texts(CHANNEL, 2)[1], "heard: and?");
    assert!(
        !scene.house.prompt().contains("pin is")
            && scene.house.prompt().matches("lunch at noon").count() == 1
    );
    scene.house.steading(&["search", "ada", "pin"]).printed("");

    assert_holds(&scene.interact(66, json!({ "name": "reroll" })).to_string(), &["does not listen"]);
    scene.interact(2, json!({ "name": "reroll" }));
    scene.sent(CHANNEL, 3);
    scene.interact(2, json!({ "name": "delete" }));
    wait_until("both are deleted", || scene.discord.calls("DELETE /channels/50/messages/").len() == 2);
    scene.tell(2, CHANNEL, "<@99> so");
    scene.sent(CHANNEL, 4);
    assert!(!scene.house.prompt().contains("and?"));
}

#[test]
fn long_replies_files_and_reactions_keep_within_its_limits() {
    let (scene, store) = (Scene::new(""), Server::script(vec![testkit::refuse(200, "attached")]).unwrap());
    let _service = scene.serve();
    scene.discord.state().refuses_once = true;
    scene.tell(1, DIRECT, &format!("say ```rs\\n{}```", "let x = 1;\\n".repeat(800)));
    let texts = scene.texts(DIRECT, 5);
    assert!(texts.iter().all(|text| text.starts_with("```rs\nlet") && text.ends_with(";\n```")));
    assert_eq!(texts.concat().matches("let x").count(), 800);

    scene.discord.write(
        1,
        DIRECT,
        "",
        json!({ "attachments": [{ "filename": "a b.txt", "size": 9, "url": format!("{}/a", store.url) }] }),
    );
    let path = scene.texts(DIRECT, 6)[5].replace("heard: (attached: ", "").replace(')', "");
    assert!(store.requests()[0].header("authorization").is_none());
    scene.tell(1, DIRECT, &format!("call send {}", json!({ "files": [path] })));
    assert_eq!(scene.sent(DIRECT, 8)[6]["files[0]"]["error"]["message"], "attached");
    let liked = scene.tell(1, DIRECT, r#"call react {"emoji":"👍"}"#);
    scene.sent(DIRECT, 9);
    assert_eq!(
        scene.discord.calls(&format!("PUT /channels/101/messages/{liked}/reactions/%F0%9F%91%8D/@me")).len(),
        1
    );
}

#[test]
fn it_resumes_after_a_break_and_reads_what_it_missed_while_it_was_down() {
    let scene = Scene::new("");
    scene.tell(1, DIRECT, "say from before its time");
    std::thread::sleep(std::time::Duration::from_millis(2));
    let (service, count) =
        (scene.serve(), |op| scene.discord.state().received.iter().filter(|other| **other == op).count());
    scene.discord.state().closes = Some(4000);
    scene.tell(1, DIRECT, "say one");
    scene.sent(DIRECT, 1);
    scene.discord.state().ignores_heartbeats = true;
    wait_until("it notices the silence", || count(6) == 2);
    assert_eq!(count(2), 1);
    service.stop();

    scene.tell(1, DIRECT, "say two");
    scene.tell(2, CHANNEL, "<@99> say three");
    (0..150).for_each(|_| _ = scene.tell(66, CHANNEL, "chatter"));
    scene.tell(2, CHANNEL, "<@99> say four");
    let _service = scene.serve();
    assert_eq!([scene.texts(DIRECT, 2), scene.texts(CHANNEL, 2)], [["one", "two"], ["three", "four"]]);
    scene.discord.state().closes = Some(4014);
    wait_until("it says what to do", || scene.house.journal().contains("Message Content Intent"));
}

#[test]
fn only_the_owner_accepts_a_plan() {
    let scene = Scene::new("approval = 'review'");
    let _service = scene.serve();
    scene.tell(2, CHANNEL, r#"<@99> call plan {"plan":"- do it"}"#);
    scene.sent(CHANNEL, 1);
    scene.tell(2, CHANNEL, "<@99> yes");
    assert_holds(&scene.texts(CHANNEL, 2)[1], &["did not accept"]);
    scene.tell(2, CHANNEL, r#"<@99> call plan {"plan":"- again"}"#);
    let button =
        json!({ "custom_id": scene.sent(CHANNEL, 3)[2]["components"][0]["components"][0]["custom_id"] });
    assert_holds(&scene.interact(2, button.clone()).to_string(), &["Only the agent's owner"]);
    assert_eq!(scene.interact(1, button)["type"], 7);
    assert_holds(&scene.texts(CHANNEL, 4)[3], &["accepted the plan"]);
}
