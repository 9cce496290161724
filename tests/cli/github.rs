//! A mock of GitHub's REST API, beside a real git server. With the path of GitHub's published description in
//! `GITHUB_API_DESCRIPTION`, each request and each answer is held against it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testkit::{Answer, Request, Server, Site};
use url::Url;

use crate::rig::{Rig, write};

pub const TOKEN: &str = "ghp_4c1d9e0b77aa52f3";

static DESCRIPTION: LazyLock<Option<Value>> = LazyLock::new(|| {
    let file = std::env::var_os("GITHUB_API_DESCRIPTION")?;
    Some(serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap())
});

pub struct GitHub {
    hub: Arc<Mutex<Hub>>,
    pub site: Site,
    _server: Server,
}

#[derive(Default)]
pub struct Hub {
    git_url: String,
    /// Each with its repository, its list and its issue's number.
    posts: Vec<(String, &'static str, u64, Value)>,
    pulls: Vec<(String, u64, Value)>,
    /// What was posted, but for reactions.
    pub written: Vec<(String, Value)>,
    pub reactions: Vec<String>,
    pub answered: Vec<(Request, u16)>,
    /// Given once, to the next request whose path holds the text.
    pub setbacks: Vec<(&'static str, Answer)>,
    /// The next post is made, and answered with an error.
    pub loses_an_answer: bool,
    faults: Vec<String>,
}

impl GitHub {
    /// It has `acme/app` and `acme/lib`, to which only `ada` can write. `settings` go under `[watch]`.
    pub fn new(rig: &mut Rig, settings: &str) -> Self {
        rig.sh("for name in app lib; do git clone -q --bare . ../site/acme/$name.git; done");
        let site = Site::start(&rig.outside("site")).unwrap();
        let git_url = format!("https://localhost:{}/git", site.port);
        let hub = Arc::new(Mutex::new(Hub { git_url, ..Hub::default() }));
        let shared = hub.clone();
        let server = Server::answering(move |request| shared.lock().unwrap().answer(request)).unwrap();
        write(&rig.data.join("ca.pem"), &site.authority);
        rig.set("HUB_TOKEN", TOKEN);
        let url = server.url.replace("127.0.0.1", "localhost");
        let watch =
            format!("api_url = '{url}'\ntoken = {{ env = 'HUB_TOKEN' }}\npoll_seconds = 1\n{settings}");
        let repositories = "repositories = ['acme/app', 'Acme/Lib']";
        rig.configure(
            &format!("[network]\nextra_ca = 'ca.pem'\n[watch]\n{repositories}\n{watch}"),
            "[models",
        );
        Self { hub, site, _server: server }
    }

    pub fn hub(&self) -> MutexGuard<'_, Hub> {
        self.hub.lock().unwrap()
    }
}

impl Drop for GitHub {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.hub().faults.is_empty(), "{:?}", self.hub().faults);
    }
}

impl Hub {
    pub fn issue(&mut self, repository: &str, number: u64, author: &str, text: &str) -> &mut Value {
        let more = json!({ "number": number, "title": "A title", "closed_at": null });
        self.add(repository, "issues", number, author, text, more)
    }

    /// Its branch is in `source`.
    pub fn pull(&mut self, repository: &str, number: u64, (source, branch): (&str, &str)) {
        let side = |name, branch| json!({ "ref": branch, "repo": self.repository(name) });
        let pull = json!({ "head": side(source, branch), "base": side(repository, "main") });
        self.pulls.push((repository.into(), number, pull));
        self.issue(repository, number, "someone", "A change.")["pull_request"] = json!({});
    }

    pub fn comment(&mut self, repository: &str, number: u64, author: &str, text: &str) -> u64 {
        let more = json!({ "issue_url": format!("https://api.test/repos/{repository}/issues/{number}") });
        self.add(repository, "issues/comments", number, author, text, more)["id"].as_u64().unwrap()
    }

    pub fn line_comment(&mut self, repository: &str, number: u64, author: &str, text: &str) -> u64 {
        let url = format!("https://api.test/repos/{repository}/pulls/{number}");
        let more = json!({ "pull_request_url": url, "path": "README", "diff_hunk": "@@ -1 +1 @@\n+hunk" });
        self.add(repository, "pulls/comments", number, author, text, more)["id"].as_u64().unwrap()
    }

    pub fn review(&mut self, repository: &str, number: u64, author: &str, text: &str) {
        let more =
            json!({ "pull_request_url": format!("https://api.test/repos/{repository}/pulls/{number}") });
        let review = self.add(repository, "reviews", number, author, text, more).as_object_mut().unwrap();
        let time = review.remove("updated_at").and(review.remove("created_at")).unwrap();
        review.insert("submitted_at".into(), time);
    }

    fn add(
        &mut self,
        repository: &str,
        list: &'static str,
        number: u64,
        author: &str,
        text: &str,
        more: Value,
    ) -> &mut Value {
        let id = self.posts.len() + 1000;
        self.posts.push((repository.into(), list, number, more));
        let now = self.now().to_string();
        for (.., issue) in
            self.posts.iter_mut().filter(|post| (&*post.0, post.1, post.2) == (repository, "issues", number))
        {
            issue["updated_at"] = json!(now);
        }
        let post = &mut self.posts.last_mut().unwrap().3;
        (post["id"], post["user"], post["body"]) = (json!(id), json!({ "login": author }), json!(text));
        (post["created_at"], post["updated_at"]) = (json!(now), json!(now));
        post["html_url"] = json!(format!("https://hub.test/{repository}/{id}"));
        post
    }

    /// Each post takes a minute.
    fn now(&self) -> Timestamp {
        Timestamp::from_second(1_700_000_000).unwrap() + SignedDuration::from_mins(self.posts.len() as i64)
    }

    fn repository(&self, name: &str) -> Value {
        json!({ "full_name": name, "clone_url": format!("{}/{name}.git", self.git_url), "default_branch": "main" })
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let url: Url = format!("http://{}{}", request.header("host").unwrap(), request.path).parse().unwrap();
        let answer = match self.setbacks.iter().position(|(text, _)| request.path.contains(text)) {
            Some(place) => self.setbacks.remove(place).1,
            None if request.header("authorization") != Some(&format!("Bearer {TOKEN}")) => {
                Answer::Status(401, Vec::new(), json!({ "message": "Bad credentials" }).to_string())
            }
            None => self.serve(request, &url),
        };
        let Answer::Status(status, mut headers, body) = answer else { unreachable!() };
        headers.push(("date", self.now().strftime("%a, %d %b %Y %H:%M:%S GMT").to_string()));
        if request.header("user-agent").is_none() {
            self.faults.push("a request has no user agent".into());
        }
        self.answered.push((request.clone(), status));
        Answer::Status(status, headers, body)
    }

    fn serve(&mut self, request: &Request, url: &Url) -> Answer {
        let parts: Vec<_> = url.path_segments().unwrap().collect();
        let (repository, mut headers) = (parts[1..3].join("/"), Vec::new());
        let found = if request.body.is_empty() {
            self.read(&repository, &parts[3..]).map(|found| (200, paged(found, url, &mut headers)))
        } else {
            Some((201, self.write(&repository, &parts[3..], request.json())))
        };
        let Some((status, body)) = found else {
            return Answer::Status(404, headers, r#"{"message": "Not Found"}"#.into());
        };
        self.faults.extend(DESCRIPTION.as_ref().and_then(|_| conform(request, url, status, &body).err()));
        if status == 201 && parts.last() != Some(&"reactions") && std::mem::take(&mut self.loses_an_answer) {
            return testkit::refuse(502, "lost");
        }
        let tag = format!("W/\"{}\"", BuildHasherDefault::<DefaultHasher>::new().hash_one(&body));
        if request.header("if-none-match") == Some(&tag) {
            return Answer::Status(304, Vec::new(), String::new());
        }
        headers.push(("etag", tag));
        Answer::Status(status, headers, body.to_string())
    }

    fn read(&self, repository: &str, path: &[&str]) -> Option<Value> {
        let list = |name: &str, number: Option<&str>| -> Value {
            let posts = self.posts.iter().filter(|post| (&*post.0, post.1) == (repository, name));
            posts
                .filter(|post| number.is_none_or(|number| post.2.to_string() == number))
                .map(|post| post.3.clone())
                .collect()
        };
        Some(match *path {
            _ if !["acme/app", "acme/lib"].contains(&repository) => return None,
            [] => self.repository(repository),
            ["issues"] => list("issues", None)
                .as_array()?
                .iter()
                .filter(|issue| issue["closed_at"].is_null())
                .cloned()
                .collect(),
            ["pulls"] => list("opened", None),
            [kind, "comments"] => list(&format!("{kind}/comments"), None),
            ["issues", number] => list("issues", Some(number)).get(0)?.clone(),
            ["pulls", number] => {
                self.pulls.iter().find(|pull| pull.0 == repository && pull.1.to_string() == number)?.2.clone()
            }
            [kind, number, "comments"] => list(&format!("{kind}/comments"), Some(number)),
            ["pulls", number, "reviews"] => list("reviews", Some(number)),
            ["collaborators", login, "permission"] => {
                json!({ "permission": if login == "ada" { "write" } else { "read" } })
            }
            _ => return None,
        })
    }

    /// The token is Ada's, so her name is on what the watcher posts.
    fn write(&mut self, repository: &str, path: &[&str], body: Value) -> Value {
        let (place, text) =
            (format!("{repository}/{}", path.join("/")), body["body"].as_str().unwrap_or_default());
        match *path {
            [.., "reactions"] => {
                self.reactions.push(place);
                return body;
            }
            ["pulls"] => _ = self.add(repository, "opened", 0, "ada", text, json!({})),
            ["pulls", number, ..] => _ = self.line_comment(repository, number.parse().unwrap(), "ada", text),
            _ => _ = self.comment(repository, path[1].parse().unwrap(), "ada", text),
        }
        self.written.push((place, body));
        self.posts.last().unwrap().3.clone()
    }
}

fn paged(found: Value, url: &Url, headers: &mut Vec<(&'static str, String)>) -> Value {
    let Value::Array(mut items) = found else { return found };
    let given = |name| url.query_pairs().filter(|pair| pair.0 == name).last().map(|pair| pair.1.into_owned());
    if given("sort").is_some_and(|key| key == "updated")
        && given("direction").is_some_and(|way| way == "desc")
    {
        items.sort_by_key(|item| std::cmp::Reverse(item["updated_at"].to_string()));
    }
    let number = |name, usual: usize| given(name).map_or(usual, |text| text.parse().unwrap());
    let (size, page) = (number("per_page", 30).min(100), number("page", 1));
    if items.len() > size * page {
        headers.push((
            "link",
            format!("<{url}&page=1>; rel=\"first\", <{url}&page={}>; rel=\"next\"", page + 1),
        ));
    }
    items.into_iter().skip(size * (page - 1)).take(size).collect()
}

fn conform(request: &Request, url: &Url, status: u16, answer: &Value) -> Result<(), String> {
    let fits = |template: &&String| {
        let (wanted, given) = (template.split('/'), url.path().split('/'));
        wanted.clone().count() == given.clone().count()
            && wanted.zip(given).all(|(a, b)| a == b || a.starts_with('{'))
    };
    let paths = DESCRIPTION.as_ref().unwrap()["paths"].as_object().unwrap();
    let template = paths.keys().filter(fits).min_by_key(|template| template.matches('{').count());
    let operation = &paths[template.ok_or(format!("{url} is unknown"))?][request.method.to_lowercase()];
    let parameters = operation["parameters"].as_array().ok_or(format!("{url} does not take that method"))?;
    for (name, value) in url.query_pairs() {
        let known = parameters.iter().map(resolved).find(|parameter| parameter["name"] == *name);
        let value = value.parse::<u64>().map_or(json!(value), Value::from);
        hold(&value, &known.ok_or(format!("{url} takes no {name}"))?["schema"], &name)?;
    }
    let schema = |message: &Value| resolved(message)["content"]["application/json"]["schema"].clone();
    if !request.body.is_empty() {
        let (body, schema) = (request.json(), schema(&operation["requestBody"]));
        let mut required = schema["required"].as_array().into_iter().flatten();
        required
            .find(|name| body.get(name.as_str().unwrap()).is_none())
            .map_or(Ok(()), |name| Err(format!("{url} needs {name}")))?;
        hold(&body, &schema, url.path())?;
    }
    hold(answer, &schema(&operation["responses"][status.to_string()]), url.path())
}

fn resolved(node: &Value) -> &Value {
    node["$ref"].as_str().map_or(node, |path| DESCRIPTION.as_ref().unwrap().pointer(&path[1..]).unwrap())
}

/// The mock leaves out the fields that nothing reads.
fn hold(value: &Value, schema: &Value, place: &str) -> Result<(), String> {
    let schema = resolved(schema);
    let is_right = match (value, schema["type"].as_str().unwrap_or_default()) {
        (Value::Null, _) => schema["nullable"] == true,
        (Value::Object(fields), "object") => {
            return fields.iter().try_for_each(|(name, field)| {
                hold(field, &schema["properties"][name], &format!("{place}.{name}"))
            });
        }
        (Value::Array(items), "array") => {
            return items.iter().try_for_each(|item| hold(item, &schema["items"], place));
        }
        (Value::String(_), "string") | (Value::Number(_), "integer") => {
            schema["enum"].as_array().is_none_or(|choices| choices.contains(value))
        }
        _ => false,
    };
    if is_right { Ok(()) } else { Err(format!("{place} cannot be {value}")) }
}
