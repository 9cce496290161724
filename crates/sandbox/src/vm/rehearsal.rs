//! A session that holds nothing of the user's, for a machine that is to be cloned.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use wire::link::Link;
use wire::machine::{Delivery, Machine, Question, STAGES, Stamps};
use wire::path::RelativePath;
use wire::{Ack, Confinement, ImageSetup, Open, Setup, frame};

/// Before a snapshot. Every clone then finds these cached, and shares them.
pub(super) const USE_TOOLS: &str = r#"for program in bash git ls; do $program --version; done
    for tool in cat chmod cp cut diff echo env find grep head mkdir mv rm sed sleep sort tail touch tr true wc xargs
    do set -- "$@" /usr/bin/$tool /bin/$tool; done; cat "$@" > /dev/null"#;
/// What any command costs.
pub(super) const DO_LITTLE: &str = "echo";

const PROP_FOLDERS: usize = 8;
const PROP_FILES: usize = 24;
const PROP_BYTES: usize = 2000;

/// Returns once `script` has ended. `scratch` is a folder of the host's.
pub(super) async fn play(link: &Link, script: &str, scratch: &Path) -> Result<()> {
    let (props, stage) = (tempfile::tempdir_in(scratch)?, PathBuf::from(STAGES[0]));
    for n in 0..PROP_FILES {
        let folder = props.path().join((n % PROP_FOLDERS).to_string());
        fs_err::create_dir_all(&folder)?;
        fs_err::write(folder.join(n.to_string()), [b'\n'; PROP_BYTES])?;
    }
    let setup = Setup {
        environment: vec![("LANG".into(), "C.UTF-8".into())],
        directory: stage.clone().into(),
        confinement: Some(Confinement { memory_bytes: u64::MAX, processes: u64::MAX }),
        forwarded: Vec::new(),
        proxy_port: None,
        guest: Vec::new(),
        image: Some(ImageSetup { bundle: String::new(), defaults: Vec::new() }),
        machine: Some(Machine {
            time: SystemTime::now(),
            seed: [0; 32],
            folders: STAGES.map(Into::into).into(),
        }),
        pod: None,
        executables: None,
    };
    frame::receive::<Vec<String>>(&mut link.request(&Open::Setup(setup)).await?).await?;

    let delivery = Delivery { read_only: vec![STAGES[1].into()], questions: 1, may_wait: true };
    let mut delivery = link.request(&Open::Deliver(delivery)).await?;
    tree::send(&mut delivery, move |packer| packer.add(props.path(), &stage, &|_, _| true)).await?;
    let (root, files) = (STAGES[0].into(), vec![RelativePath::new("0/0")?]);
    frame::send(&mut delivery, &Question { root, files, repositories: vec![STAGES[0].into()] }).await?;
    frame::receive::<Result<Stamps, String>>(&mut delivery).await?.map_err(anyhow::Error::msg)?;

    let mut program = link.request(&Open::Exec(crate::command_of(["sh", "-c", script]))).await?;
    let (mut nowhere, secured) =
        (tokio::io::sink(), async move { frame::receive::<Ack>(&mut delivery).await });
    tokio::try_join!(tokio::io::copy(&mut program, &mut nowhere), secured)?.1.map_err(anyhow::Error::msg)
}
