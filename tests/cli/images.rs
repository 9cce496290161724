//! Images: importing, pulling and building them, and running in them under bubblewrap.

use std::process::{Child, Stdio};

use crate::processes::{kill, signal};
use crate::rig::{Ran, Rig, assert_holds, free_port, skip, start_until_output, wait_until, write};
use crate::toolchains::with_real;
use crate::web::Web;

/// Makes `../root` and `../tiny.tar`: like Alpine, it has BusyBox, and neither bash nor glibc.
pub fn with_tiny_image(rig: Rig) -> Option<Rig> {
    if rig
        .sh("busybox=$(command -v busybox) && ! ldd $busybox > /dev/null 2>&1 && echo static || :")
        .is_empty()
    {
        skip("a static busybox is not installed");
        return None;
    }
    rig.sh("mkdir -p ../root/bin ../root/etc; cd ../root; cp $(command -v busybox) bin/; echo tiny > etc/name
            for name in $(bin/busybox --list | grep -vx busybox); do ln -s /bin/busybox bin/$name; done; tar -cf ../tiny.tar .");
    Some(rig)
}

#[track_caller]
fn in_image(rig: &Rig, image: &str, script: &str) -> Ran {
    rig.steading(&["exec", "--image", image, "--", "sh", "-ec", script]).succeeded()
}

/// What is in the folder of images, but for their names.
fn stored(rig: &Rig) -> usize {
    rig.sh("ls -A ../data/images | grep -vx names || :").lines().count()
}

/// Makes `../saved.tar` as `docker save` would, from the tiny image and a layer that changes it.
fn save_with_two_layers(rig: &Rig) {
    rig.sh(r#"cd ../root; mkdir -p opt/old/deep; touch opt/old/deep/a etc/gone; mkdir ../saved; tar -cf ../saved/one.tar .
        mkdir -p ../two/etc ../two/opt/old/deep; cd ../two; touch etc/.wh.gone opt/old/deep/b opt/old/.wh..wh..opq; echo second > etc/name
        tar -cf ../saved/two.tar etc opt/old/deep opt/old/.wh..wh..opq; cd ../saved
        printf '{"architecture":"amd64","os":"linux","config":{"Env":["PATH=/bin","GREETING=hello"]},"rootfs":{"type":"layers","diff_ids":["sha256:%.64s","sha256:%.64s"]}}' \
            "$(sha256sum one.tar)" "$(sha256sum two.tar)" > config.json
        echo '[{"Config":"config.json","RepoTags":["saved:latest"],"Layers":["one.tar","two.tar"]}]' > manifest.json; tar -cf ../saved.tar *"#);
}

const OF_TWO_LAYERS: (&str, &str) = (
    "echo $GREETING $(cat /etc/name); find /opt -type f; [ ! -e /etc/gone ]",
    "hello second\n/opt/old/deep/b\n",
);

#[test]
fn an_image_is_the_whole_system_and_no_write_reaches_it() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    rig.steading(&["image", "import", "tiny", "../tiny.tar"]).succeeded();
    write(&rig.home.join("diary"), "private");
    let script = format!(
        "id -u; cat /etc/name README; echo changed > /etc/name; chown 7:7 /etc/name; echo new > file; [ ! -e /usr -a ! -e {} ]
         grep Seccomp: /proc/self/status; ! unshare -U true || exit 1",
        rig.home.display()
    );
    in_image(&rig, "tiny", &script).printed("0\ntiny\nhello\nSeccomp:\t2\n");
    rig.apply();
    in_image(&rig, "tiny", "cat /etc/name file").printed("tiny\nnew\n");
}

#[test]
fn an_archive_is_the_same_image_however_it_is_compressed() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    rig.sh("$STEADING image import plain ../tiny.tar; gzip -c ../tiny.tar | $STEADING image import piped -
            for tool in xz zstd; do ! command -v $tool || { $tool -1 -c ../tiny.tar > ../packed; $STEADING image import $tool ../packed; }; done");
    assert_eq!(stored(&rig), 1);
    assert_holds(
        &rig.steading(&["image", "ls"]).stdout,
        &["IMAGE", "piped", "plain", "imported from tiny.tar"],
    );
    rig.steading(&["exec", "--image", "plian", "true"])
        .exited(125)
        .said(&["there is no image `plian`", "`plain`"]);
}

#[test]
fn a_docker_save_archive_keeps_its_layers_whiteouts_and_variables() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    save_with_two_layers(&rig);
    rig.steading(&["image", "import", "saved", "../saved.tar"]).succeeded();
    in_image(&rig, "saved", OF_TWO_LAYERS.0).printed(OF_TWO_LAYERS.1);

    for (change, complaint) in [
        ("sed -i s/second/SECOND/ two.tar", "layer 2 is damaged"),
        ("sed -i s/amd64/arm64/ config.json", "it is for linux/arm64"),
        ("rm one.tar", "it lacks \"one.tar\""),
        ("sed -i 's#one.tar#../../../../../../../../etc/passwd#' manifest.json", "it lacks"),
        ("echo '[' > manifest.json", "its manifest.json is not valid"),
    ] {
        rig.sh(&format!("rm -rf ../bad; cp -r ../saved ../bad; cd ../bad; {change}; tar -cf ../bad.tar *"));
        rig.steading(&["image", "import", "saved", "../bad.tar"]).exited(1).said(&[complaint]);
    }
    assert_eq!(stored(&rig), 1);
    in_image(&rig, "saved", OF_TWO_LAYERS.0).printed(OF_TWO_LAYERS.1);
}

#[test]
fn a_corrupt_or_hostile_archive_is_refused_and_leaves_nothing() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    rig.sh("mkdir ../victim; echo safe > ../victim/file");
    let victim = rig.outside("victim").display().to_string();
    let through_link = format!(
        "ln -s {victim} out; tar -cf ../bad bin out; tar -rf ../bad --transform s,etc/name,out/file, etc/name; rm out"
    );
    let hard_link = format!(
        "ln etc/name hard; tar -P -cf ../bad --transform 's,etc/name,{victim}/file,RS' bin etc/name hard; rm hard"
    );
    for (making, complaint) in [
        ("seq 9999 > ../bad", "not a tar archive"),
        (": > ../bad", "not a root file system"),
        ("tar -C .. -cf ../bad root", "not a root file system"),
        ("head -c 500000 ../tiny.tar > ../bad", "ends in the middle"),
        ("gzip -c ../tiny.tar | head -c -6 > ../bad", "damaged"),
        (
            "tar -P -cf ../bad --transform s,etc/name,../../../victim/file, bin etc/name",
            "leads out of the archive",
        ),
        (&through_link, "could not unpack \"out/file\""),
        (&hard_link, "it is a hard link to"),
        ("truncate -s 40G huge; tar -S -cf ../bad bin huge; rm huge", "more than 32 GiB"),
        ("mv etc real; ln -s /proc/self/cwd/real etc; tar -cf ../bad .", "its /etc is not a folder"),
    ] {
        rig.sh(&format!("cd ../root; {making}"));
        rig.steading(&["image", "import", "bad", "../bad"]).exited(1).said(&["could not import", complaint]);
        assert_eq!(
            (stored(&rig), rig.sh("cat ../victim/*; stat -c %h ../victim/file")),
            (0, "safe\n1\n".into()),
            "{making}"
        );
    }
    rig.steading(&["image", "import", "../name", "../tiny.tar"]).exited(2);
}

#[test]
fn an_image_has_no_set_id_file_on_the_host_and_cannot_load_code_into_the_guest() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    rig.sh("cd ../root; chmod 6755 bin/busybox; echo /evil.so > etc/ld.so.preload; mkdir -p run/steading/tools/lib; ln -s /etc proc
            touch run/steading/tools/lib/planted; tar -cf ../odd.tar .; $STEADING image import odd ../odd.tar");
    assert_eq!(rig.sh("find ../data/images -perm /6000"), "");
    in_image(
        &rig,
        "odd",
        "[ ! -e /etc/ld.so.preload -a ! -e /run/steading/tools/lib/planted -a -d /proc/self ]",
    );
}

#[test]
fn a_build_runs_in_a_sandbox_and_is_cached_by_its_content() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    rig.steading(&["image", "import", "tiny", "../tiny.tar"]).succeeded();
    let recipe = "base = 'tiny'\nenv = { WHO = 'me' }\ncommands = ['''\n[ ! -e README ]; rm /etc/name\necho $WHO $(head -c 9 /dev/urandom | base64) > /made\n''']\n";
    write(&rig.outside("a.toml"), recipe);
    write(&rig.outside("b.toml"), &format!("\u{feff}# The same.\n\n{recipe}").replace('\n', "\r\n"));
    let build = |arguments: &[&str]| {
        rig.steading(&[&["image", "build"], arguments].concat()).succeeded();
        in_image(&rig, arguments[0], "[ ! -e /etc/name ]; echo $WHO; cat /made").stdout
    };
    let first = build(&["a", "../a.toml"]);
    assert!(first.starts_with("me\nme "), "{first}");
    assert_eq!(build(&["b", "../b.toml"]), first);
    assert_ne!(build(&["b", "../b.toml", "--run", "true"]), first);
    assert_ne!(build(&["a", "../a.toml", "--fresh"]), first);
    assert_eq!(
        (stored(&rig), rig.sh("grep -rl 'BEGIN CERT' ../data/images/*/root/etc || :")),
        (3, String::new())
    );

    rig.steading(&["image", "build", "a", "--base", "tiny", "--run", "echo why; exit 3"])
        .exited(1)
        .said(&["why", "ended with 3"]);
    rig.steading(&["image", "build", "a", "--base", "tiny", "--package", "git"])
        .exited(1)
        .said(&["none of apt, apk"]);
    rig.steading(&["image", "build", "a", "--base", "tiny", "--package=-o"])
        .exited(2)
        .said(&["not the name of a package"]);
    assert_eq!((stored(&rig), rig.sh("ls ../data/sessions")), (3, String::new()));
}

#[test]
fn a_removed_image_stays_for_as_long_as_a_session_needs_it() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    rig.steading(&["image", "import", "tiny", "../tiny.tar"]).succeeded();
    let session = start_until_output(&mut rig.command(&[
        "exec",
        "--image",
        "tiny",
        "sh",
        "-c",
        "echo work > file; echo ready; sleep 600",
    ]));
    kill(session);
    rig.steading(&["image", "rm", "tiny"]).succeeded().said(&["stay for as long as a session needs them"]);
    assert_holds(&rig.steading(&["diff"]).succeeded().stdout, &["+work"]);
    rig.sh("$STEADING image import again ../tiny.tar; $STEADING image rm again");
    assert_eq!(stored(&rig), 0);
    rig.steading(&["image", "rm", "tiny"]).exited(2);
}

struct Registry(Child);

impl Drop for Registry {
    fn drop(&mut self) {
        signal(&self.0, rustix::process::Signal::TERM);
        let _ = self.0.wait();
    }
}

/// Docker's own registry on loopback, holding `team/saved:1`. Returns its port too. `settings` go on in its `http`.
pub fn real_registry(rig: &Rig, settings: &str) -> (impl Drop + use<>, u16) {
    let port = free_port();
    let folder = rig.outside("registry").display().to_string();
    write(
        &rig.outside("registry.yml"),
        &format!(
            "version: 0.1\nstorage: {{ filesystem: {{ rootdirectory: {folder} }} }}\nhttp: {{ addr: '127.0.0.1:{port}', {settings} }}\n"
        ),
    );
    let mut server = rig.program("timeout");
    server
        .args(["1200", "docker-registry", "serve", "../registry.yml"])
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let server = Registry(server.spawn().unwrap());
    save_with_two_layers(rig);
    wait_until("the registry listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    rig.sh(&format!(
        "{SKOPEO} --dest-tls-verify=false docker-archive:../saved.tar docker://127.0.0.1:{port}/team/saved:1"
    ));
    (server, port)
}

const SKOPEO: &str = "XDG_RUNTIME_DIR=$PWD/.. skopeo --insecure-policy --tmpdir .. copy -q";

#[test]
fn an_image_is_pulled_from_a_real_registry_and_imported_from_an_oci_archive() {
    let Some(rig) = with_real(Rig::new(), "docker-registry --version && skopeo").and_then(with_tiny_image)
    else {
        return;
    };
    let (_registry, port) = real_registry(&rig, "");
    in_image(&rig, &format!("127.0.0.1:{port}/team/saved:1"), OF_TWO_LAYERS.0).printed(OF_TWO_LAYERS.1);
    rig.steading(&["image", "pull", "short", &format!("localhost:{port}/team/saved:1")]).succeeded();
    assert_eq!((stored(&rig), rig.sh("ls ../data/downloads")), (1, String::new()));
    rig.steading(&["image", "pull", &format!("localhost:{port}/team/saved:2")]).exited(1).said(&[
        "404",
        "manifest unknown",
        "name and tag",
    ]);

    rig.sh(&format!(
        "{SKOPEO} docker-archive:../saved.tar oci:../oci:1; tar -C ../oci -c . | $STEADING image import oci -"
    ));
    in_image(&rig, "oci", OF_TWO_LAYERS.0).printed(OF_TWO_LAYERS.1);
}

#[test]
fn a_pull_logs_in_chooses_its_platform_resumes_and_checks_every_layer() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    save_with_two_layers(&rig);
    let mut web = Web::new(rig, "", "");
    web.flags.clear();
    write(&web.outside("site/token"), r#"{ "token": "registry-token" }"#);
    write(
        &web.home.join(".docker/config.json"),
        &web.spell(r#"{ "auths": { "api.example.test:PORT": { "auth": "bWU6cHc=" } } }"#),
    );
    web.sh(r#"mkdir -p ../site/app/blobs ../site/app/manifests; cd ../site/app
        add() { hash=sha256:$(sha256sum < $2 | cut -c-64); cp $2 $1/$hash; printf '"digest":"%s","size":%s' $hash $(stat -c %s $2); }
        echo "{\"config\":{$(add blobs ../../saved/config.json)},\"layers\":[{$(add blobs ../../saved/one.tar)},{$(add blobs ../../saved/two.tar)}]}" > image
        entry() { echo "{$(add manifests $1),\"platform\":{\"os\":\"linux\",\"architecture\":\"$2\"}}"; }
        echo "{\"manifests\":[$(entry ../token arm64),$(entry image amd64)]}" > manifests/latest"#);
    let pull = || web.steading(&["image", "pull", "app", &web.spell("api.example.test:PORT/app")]);

    web.sh("sed -i s/wh.gone/wh.GONE/ ../site/app/blobs/*");
    pull().exited(1).said(&["could not download layer 2", "checksum is wrong"]);
    web.sh("sed -i s/wh.GONE/wh.gone/ ../site/app/blobs/*");
    pull().succeeded();
    in_image(&web, "app", OF_TWO_LAYERS.0).printed(OF_TWO_LAYERS.1);

    let requests = web.site.requests();
    let first_layer = web.sh("sha256sum < ../saved/one.tar | cut -c-64");
    let of_first_layer = requests
        .iter()
        .filter(|request| request.path.starts_with("other") && request.path.ends_with(first_layer.trim()));
    assert_eq!(
        of_first_layer.map(|request| request.header("range").is_some()).collect::<Vec<_>>(),
        [false, true]
    );
    assert!(
        requests
            .iter()
            .all(|request| !request.path.starts_with("other") || request.header("authorization").is_none())
    );
    let login = requests
        .iter()
        .find(|request| request.path.contains("/token?service=test&scope=repository%3Aapp%3Apull"))
        .unwrap();
    assert_eq!(login.header("authorization"), Some("Basic bWU6cHc="));
}
