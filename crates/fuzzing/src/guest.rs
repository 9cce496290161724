//! Each plays a guest with the bytes that it is given. The host must come to an end, and keep its promises.

use std::cell::LazyCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use broker::{Cap, Caps, Gate, GateSettings, Proxy, Upstream};
use sandbox::Sandbox;
use store::Store;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use wire::frame::{self, Channel};
use wire::lifeline::Lifeline;
use wire::link::{Incoming, Link, Side, VERSION};
use workspace::{Manifest, Storage};

const BUFFER_BYTES: usize = 1 << 20;
/// The guest has hung up by then, so only a host that is stuck takes this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// Anything at all, after the handshake.
pub fn multiplexing(data: &[u8]) {
    play(async {
        let (host, _guest) =
            hung_up_after(&[&b"steading"[..], &VERSION.to_be_bytes(), data].concat()).await?;
        let (_link, mut incoming) = Link::connect(host, Side::Host).await?;
        while let Some(mut stream) = incoming.next().await {
            let _ = frame::receive::<wire::conversation::Request>(&mut stream).await;
        }
        Ok(())
    });
}

pub fn lifeline(data: &[u8]) {
    play(async {
        let ((host, _guest), (mut lifeline, mut end)) = (hung_up_after(data).await?, Lifeline::new());
        end.write_all(b"some bytes to confirm").await?;
        assert!(lifeline.carry(host).await.is_err());
        Ok(())
    });
}

/// The first line opens it, and the rest is sent through it. No rule allows anything, so nothing succeeds.
pub fn connection(data: &[u8]) {
    thread_local! {
        static PROXY: LazyCell<Result<(Proxy, tempfile::TempDir)>> = LazyCell::new(closed_proxy);
    }
    let (dial, sent) = data.split_at(data.iter().position(|&b| b == b'\n').map_or(data.len(), |end| end + 1));
    play(async {
        let proxy = PROXY.with(|made| {
            made.as_ref().map(|(proxy, _)| proxy.clone()).map_err(|error| anyhow::anyhow!("{error:#}"))
        })?;
        let ((_host, relayed), (guest, _)) = linked().await?;
        proxy.attend(Some((relayed, None)));
        let (mut stream, mut answer) = (guest.open().await?, Vec::new());
        let _ = stream.write_all(&[&message(dial), sent].concat()).await;
        let _ = stream.shutdown().await;
        let _ = stream.read_to_end(&mut answer).await;
        // Only a CONNECT is answered 200, with no header but the date.
        let successes = answer.split(|&b| b == b'\n').filter(|line| line.starts_with(b"HTTP/1.1 2")).count();
        assert!(successes <= sent.windows(7).filter(|word| word == b"CONNECT").count());
        Ok(())
    });
}

/// Each line is a message, or after `=` some content.
pub fn checkpoint(data: &[u8]) {
    confined(|place| {
        play(async {
            let ((host, _), (_guest, mut incoming)) = linked().await?;
            let (storage, manifest, sandbox) =
                (Storage::new(place.to_owned()), Manifest::default(), Sandbox::elsewhere(host));
            let answering = async {
                let mut stream = incoming.next().await?;
                for line in data.split(|&b| b == b'\n') {
                    match line.strip_prefix(b"=") {
                        Some(content) => {
                            frame::send_data(&mut stream, Channel::Output, content).await.ok()?
                        }
                        None => stream.write_all(&message(line)).await.ok()?,
                    }
                }
                stream.shutdown().await.ok().map(|()| stream)
            };
            let (taken, _) = tokio::join!(
                storage.take_checkpoint(&manifest, &sandbox, Some("/output".as_ref())),
                answering
            );
            for change in taken.iter().flat_map(|checkpoint| &checkpoint.changes) {
                let is_plain =
                    |part: &[u8]| !part.is_empty() && part != b".." && !part.eq_ignore_ascii_case(b".git");
                assert!(change.path.as_bytes().split(|&b| b == b'/').all(is_plain), "{}", change.path);
            }
            Ok(())
        })
    });
}

/// What `cp` takes out. Each line is an entry of the archive: its kind, its name, and where it leads.
pub fn copy(data: &[u8]) {
    let mut archive = Vec::new();
    for line in data.split(|&b| b == b'\n') {
        let (mut header, mut words) = (tar::Header::new_old(), line.split(|&b| b == b' '));
        let fields = header.as_old_mut();
        for field in [&mut fields.linkflag[..], &mut fields.name, &mut fields.linkname] {
            field.iter_mut().zip(words.next().unwrap_or_default()).for_each(|(place, byte)| *place = *byte);
        }
        header.set_mode(0o755);
        header.set_size(0);
        header.set_mtime(1);
        header.set_cksum();
        archive.extend(header.as_bytes());
    }
    confined(|place| drop(tree::unpack_copy(&archive[..], place, tree::Git::LeftOut)));
}

/// Whatever `work` does with its place, all that is beside that must stay as it is.
fn confined(work: impl FnOnce(&Path)) {
    let checked = || {
        let folder = tempfile::tempdir()?;
        let (kept, place) = (folder.path().join("kept"), folder.path().join("place"));
        fs_err::write(&kept, "kept")?;
        work(&place);
        let is_known = |name: &OsStr| matches!(name.as_bytes(), b"kept" | b"place");
        assert!(fs_err::read_dir(folder.path())?.flatten().all(|entry| is_known(&entry.file_name())));
        assert_eq!(fs_err::read(kept)?, b"kept");
        anyhow::Ok(())
    };
    checked().unwrap_or_else(|error| panic!("{error:#}"));
}

fn play(scene: impl Future<Output = Result<()>>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let played =
        runtime.map(|runtime| runtime.block_on(async { tokio::time::timeout(PATIENCE, scene).await }));
    assert!(matches!(played, Ok(Ok(Ok(())))), "{played:?}");
}

/// The host's end, and then the guest's.
async fn hung_up_after(bytes: &[u8]) -> Result<(DuplexStream, DuplexStream)> {
    let (host, mut guest) = duplex(BUFFER_BYTES);
    guest.write_all(bytes).await?;
    guest.shutdown().await?;
    Ok((host, guest))
}

async fn linked() -> Result<((Link, Incoming), (Link, Incoming))> {
    let (host, guest) = duplex(BUFFER_BYTES);
    Ok(tokio::try_join!(Link::connect(host, Side::Host), Link::connect(guest, Side::Guest))?)
}

/// A frame that need not hold JSON.
fn message(bytes: &[u8]) -> Vec<u8> {
    [&[0][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn closed_proxy() -> Result<(Proxy, tempfile::TempDir)> {
    let (folder, nothing) = (tempfile::tempdir()?, Cap { cost: 0.0, tokens: 0 });
    let store = Store::open(&folder.path().join("log.db"))?;
    let (gate, _) = Gate::open(GateSettings {
        session: store.create("fuzzing", "/", "/", "")?,
        store,
        agent: String::new(),
        policy: Default::default(),
        upstream: (Upstream::new(&Default::default())?, Default::default()),
        reload: Box::new(|_| None),
        secrets: Vec::new(),
        caps: Caps { session: nothing, agent: nothing, day: nothing },
        budget: String::new(),
        tariffs: Default::default(),
        person: None,
        plugin: None,
        data: folder.path().into(),
        settings_folder: folder.path().into(),
    })?;
    Ok((Proxy::new(gate)?, folder))
}
