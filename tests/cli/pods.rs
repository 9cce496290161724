//! What is particular to Kubernetes. `scripts/test-cluster` runs these, beside a real cluster.

use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::Value;
use testkit::{say, shell};

use crate::processes::{kill, marked_seconds, sleeper};
use crate::rig::{KEY, Ran, Rig, assert_holds, start_until_output, wait_until};

/// With every right, unlike steading.
fn kubectl(rig: &Rig, line: &str) -> String {
    let cluster = std::env::var("CLUSTER").unwrap();
    rig.sh(&format!("kubectl --kubeconfig {cluster}/admin {line}"))
}

/// Its pods ask for this much of a processor, which tells them from other tests'.
fn marked(millicores: u32, more: &str) -> String {
    format!("[kubernetes]\nrequests.cpu = '{millicores}m'\n{more}\n")
}

fn pods(rig: &Rig, millicores: u32) -> Vec<Value> {
    let all: Value = kubectl(rig, "get pods -o json").parse().unwrap();
    let is_marked = |pod: &&Value| {
        pod["spec"]["containers"][1]["resources"]["requests"]["cpu"] == format!("{millicores}m")
    };
    all["items"].as_array().unwrap().iter().filter(is_marked).cloned().collect()
}

fn evict(rig: &Rig, millicores: u32) {
    let name = pods(rig, millicores)[0]["metadata"]["name"].as_str().unwrap().to_owned();
    let eviction =
        format!(r#"{{"apiVersion":"policy/v1","kind":"Eviction","metadata":{{"name":"{name}"}}}}"#);
    kubectl(
        rig,
        &format!(
            "create --raw /api/v1/namespaces/steading/pods/{name}/eviction -f - <<'END'\n{eviction}\nEND"
        ),
    );
}

fn a_pod_has_no_token_no_privilege_and_no_network_although_no_policy_is_enforced(mut rig: Rig) {
    let listener = TcpListener::bind("10.77.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    rig.set("TEST_KEY", KEY);
    rig.config(&marked(
        11,
        "[secrets.api]\nvalue.env = 'TEST_KEY'\nallow = ['GET https://api.example.test/**']",
    ));
    rig.flags.extend(["--secret", "api"].map(String::from));
    let connect = format!("(echo > /dev/tcp/10.77.0.1/{port}) 2> /dev/null && echo reached || echo closed");
    let script = format!(
        "echo ready; read -r; {connect}; grep -c : /proc/net/dev; echo $FROM_IMAGE ${{KUBERNETES_PORT:-}}; touch /usr/own
         for attempt in 'ls /var/run/secrets' 'touch /run/steading/tools/x' 'unshare -n true' 'unshare -r true' 'cat /proc/1/environ'; do
           if $attempt 2> /dev/null; then echo $attempt; fi
         done"
    );
    let mut child = start_until_output(rig.script(&script).stdin(Stdio::piped()));
    let pod = pods(&rig, 11).remove(0);
    let outside = format!("exec {} -c door -- bash -c '{connect}'", pod["metadata"]["name"]);
    assert_eq!(kubectl(&rig, &outside), "reached\n");
    let all = kubectl(&rig, "get pods,jobs,secrets,configmaps,networkpolicies -o json");
    assert!(
        !all.contains(KEY)
            && !all.contains("\"privileged\"")
            && pod["spec"]["automountServiceAccountToken"] == false
    );
    assert_holds(&kubectl(&rig, "describe networkpolicy"), &["isolated for ingress", "isolated for egress"]);
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    Ran::after(child).succeeded().printed("closed\n1\nyes\n");
    wait_until("the pod is gone", || pods(&rig, 11).is_empty());
}

fn the_cluster_s_reason_is_shown_and_nothing_stays(rig: Rig) {
    for (setting, reason) in [
        (
            "scheduling_seconds = 3\nnode_selector = { pool = 'none' }",
            "didn't match Pod's node affinity/selector",
        ),
        ("runtime_class = 'kata'", "RuntimeClass \"kata\" not found"),
        ("namespace = 'default'", "forbidden"),
        ("seccomp_profile = 'absent.json'", "cannot load seccomp profile"),
    ] {
        rig.config(&marked(12, setting));
        rig.steading(&["exec", "true"]).exited(125).said(&["could not start the pod", reason]);
    }
    rig.config(&marked(12, ""));
    let absent = ["exec", "--sandbox", "kubernetes", "--image", "127.0.0.1:9/absent", "true"];
    Ran::of(rig.program(crate::rig::executable()).args(absent))
        .exited(125)
        .said(&["ImagePull", "127.0.0.1:9/absent"]);
    wait_until("the pods are gone", || pods(&rig, 12).is_empty());
}

fn an_evicted_session_goes_on_from_its_checkpoint_in_a_new_pod(mut rig: Rig) {
    for (command, last) in [(&["run", "task"][..], "Done."), (&["loop", "task"], "LOOP_COMPLETE")] {
        let seconds = marked_seconds();
        let answers = vec![
            shell("mktemp -p . saved.XXX; sleep 3"),
            shell(&format!("sleep {seconds}")),
            shell("touch later"),
            say(last),
        ];
        let server = rig.model("openai", &marked(13, "[agent]\ncheckpoint_seconds = 1"), answers);
        let child = rig.command(command).spawn().unwrap();
        wait_until("it is at work", || sleeper(&seconds).is_some());
        evict(&rig, 13);
        Ran::after(child).succeeded().said(&["goes on in a new one", "Eviction"]);
        assert_holds(&server.requests()[2].text(), &["last checkpoint"]);
        assert_holds(&rig.steading(&["diff"]).stdout, &["saved.", "later"]);
        wait_until("the pods are gone", || pods(&rig, 13).is_empty());
    }
}

fn the_pod_of_a_dead_host_goes_away_by_itself(rig: Rig) {
    let seconds = marked_seconds();
    rig.config(&marked(14, "patience_seconds = 8"));
    let child = start_until_output(&mut rig.script(&format!("echo ready; sleep {seconds}")));
    kill(child);
    wait_until("its programs have ended", || sleeper(&seconds).is_none());
    wait_until("it is gone", || pods(&rig, 14).is_empty());
    rig.steading(&["diff"]).said(&["the pod is gone"]);
}

fn a_named_one_keeps_its_workspace_and_its_home_on_a_claim_until_it_is_removed(rig: Rig) {
    rig.config(&marked(15, ""));
    rig.up("box");
    let claim = pods(&rig, 15)[0]["spec"]["volumes"][1]["persistentVolumeClaim"]["claimName"].to_string();
    rig.sh("$STEADING ssh box 'echo work > file; echo home > ~/own'");
    rig.steading(&["snapshot", "box", "one"]).exited(2).said(&["in a cluster"]);
    rig.steading(&["down", "box"]).succeeded();
    // The cluster removes the object a moment after the pod has stopped.
    assert!(pods(&rig, 15).iter().all(|pod| pod["status"]["phase"] != "Running"));
    wait_until("the pod is gone", || pods(&rig, 15).is_empty());
    assert_holds(&rig.steading(&["diff", "box"]).stdout, &["+work"]);
    rig.up("box");
    evict(&rig, 15);
    wait_until("it has crashed", || rig.listed("box")["state"] == "crashed");
    rig.up("box");
    assert_eq!(rig.sh("$STEADING ssh box 'cat file ~/own; git status --short'"), "work\nhome\n?? file\n");
    rig.steading(&["rm", "--force", "box"]).succeeded();
    wait_until("the claim is gone", || {
        kubectl(&rig, &format!("get pvc {claim} --ignore-not-found")).is_empty()
    });
}

fn a_race_has_a_pod_for_each_attempt(mut rig: Rig) {
    let server = testkit::Server::answering(|request| {
        if request.text().contains("[exit code 0]") { say("LOOP_COMPLETE") } else { shell("touch won") }
    });
    let _server = rig.served_by(server.unwrap(), "openai", &marked(16, "patience_seconds = 30"));
    rig.steading(&["loop", "task", "--race", "3", "--check", "ls won"]).succeeded();
    assert_holds(&rig.steading(&["diff"]).stdout, &["won"]);
    wait_until("the pods are gone", || pods(&rig, 16).is_empty());
}

on_backends!([kubernetes]
    a_pod_has_no_token_no_privilege_and_no_network_although_no_policy_is_enforced
    the_cluster_s_reason_is_shown_and_nothing_stays
    an_evicted_session_goes_on_from_its_checkpoint_in_a_new_pod
    the_pod_of_a_dead_host_goes_away_by_itself
    a_named_one_keeps_its_workspace_and_its_home_on_a_claim_until_it_is_removed
    a_race_has_a_pod_for_each_attempt
);

/// It runs alone, since it takes the API server away.
#[test]
#[ignore = "`scripts/test-cluster` runs it"]
fn a_running_command_outlasts_its_stream_and_the_api_server() {
    let rig = Rig::new().on("kubernetes");
    // The first part kills the program at the far end of the stream.
    let script = "echo ready; read -r; for n in $(seq 40); do echo $n; sleep 0.1; [ $n != 5 ] || kill -9 $(grep -las 'pod-doo[r]' /proc/*/cmdline | cut -d/ -f3) 2> /dev/null || :; done; cat";
    let mut child = start_until_output(rig.script(script).stdin(Stdio::piped()));
    let mut input = child.stdin.take().unwrap();
    input.write_all(b"\n").unwrap();
    rig.sh(&format!("sleep 2; kill -9 $(cat {}/api.pid)", std::env::var("CLUSTER").unwrap()));
    input.write_all(b"typed meanwhile\n").unwrap();
    drop(input);
    let numbers: String = (1..=40).map(|n| format!("{n}\n")).collect();
    Ran::after(child).succeeded().printed(&(numbers + "typed meanwhile\n"));
}

#[test]
#[ignore = "`scripts/test-cluster` runs it"]
fn serve_runs_in_the_cluster_from_the_manifest() {
    let rig = Rig::new().on("kubernetes");
    let manifest = include_str!("../../deploy/serve.yaml").replace("steading:0.1.0", "steading-test:1");
    kubectl(&rig, &format!("apply -f - <<'END'\n{manifest}END"));
    let inside = |line: &str| format!("-n steading-host exec steading-0 -- sh -c '{line}'");
    wait_until("it serves", || {
        kubectl(&rig, "-n steading-host logs steading-0 2>&1 || :").contains("token=")
    });
    let flags = "--image steading-test:1";
    assert_eq!(
        kubectl(&rig, &inside(&format!("mkdir /tmp/p; cd /tmp/p; steading exec {flags} echo inside"))),
        "inside\n"
    );
    kubectl(&rig, "delete namespace steading-host --wait=false");
}
