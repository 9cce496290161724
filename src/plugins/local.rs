//! A local plugin's sandbox: what it sees, and how its package gets there.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use broker::policy::Host;
use broker::registries::Discovery;
use broker::{Gate, Upstream};
use diagnostic::problem;
use rmcp::transport::async_rw::AsyncRwTransport;
use sandbox::{Access, Backend, Lodger, Mount, Sandbox};
use store::Effect;
use wire::process::{Command, Exit};
use workspace::Storage;

use super::client::{Client, Era, MESSAGE_BYTES};
use super::keeper::{Keeper, Ward};
use super::plugin::{Instance, Plugin};
use super::scratch::Scratch;
use super::settings::{Workspace, expand, name_of};
use crate::cli::Grants;
use crate::network::Wiring;
use crate::provisions::Provisions;
use crate::resources::Resources;

const STATE: &str = "/state";
const PACKAGE: &str = "/package";
const INSTALL: &str = include_str!("install.sh");
const INSTALL_TIMEOUT: Duration = Duration::from_secs(600);
const SHOWN_BYTES: usize = 2000;
const INTERPRETERS: [&str; 9] = ["bash", "bun", "deno", "node", "perl", "python", "ruby", "sh", "tsx"];

/// What one sandbox has beside the system and the toolchains.
struct Share {
    mounts: Vec<Mount>,
    programs: Vec<PathBuf>,
    grants: Grants,
    has_registries: bool,
}

/// The host's files that the command runs: its program, and an interpreter's script. No other argument shows
/// anything, or a plugin would get every folder that it is told of.
pub fn programs(plugin: &Plugin) -> Vec<PathBuf> {
    let words = words(plugin);
    let Some((program, arguments)) = words.split_first() else { return Vec::new() };
    let is_interpreter =
        INTERPRETERS.contains(&name_of(program).trim_end_matches(|c: char| !c.is_alphabetic()));
    let mut arguments = arguments.iter().take_while(|word| !["-c", "-e", "-m"].contains(&word.as_str()));
    let script = arguments.find(|word| !word.starts_with('-') && *word != "run").filter(|_| is_interpreter);
    let start = own_folder(plugin).unwrap_or_else(|| "/nonexistent".into());
    [program].into_iter().chain(script).map(|word| start.join(word)).filter(|file| file.is_file()).collect()
}

pub async fn launch(plugin: &Plugin, era: Era) -> Result<Instance> {
    let (Plugin { keys, context, .. }, mut variables) = (plugin, Vec::new());
    let state = plugin.folder().join("state").join(context.share.owner.as_deref().unwrap_or("default"));
    fs_err::create_dir_all(&state)?;
    let mut mounts = vec![Mount::new(&state, STATE, Access::Writable)];
    mounts.extend(package(plugin).map(|(_, _, folder)| Mount::new(folder, PACKAGE, Access::ReadOnly)));
    let folder = own_folder(plugin);
    if let Some(folder) = &folder {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        ensure!(
            !context.home.of_user().starts_with(folder.canonicalize()?),
            "its `folder` holds your whole home"
        );
        mounts.push(Mount::new(folder, folder, Access::ReadOnly));
    }
    let programs = programs(plugin);
    // A script's own packages.
    let beside = programs
        .iter()
        .flat_map(|file| ["node_modules", "package.json"].map(|name| file.with_file_name(name)));
    let programs: Vec<_> = beside.filter(|path| path.exists()).chain(programs.clone()).collect();
    for mount in &keys.mounts {
        mounts.push(mount.resolve(&context.home.settings, Path::new(STATE))?);
    }
    if let Some(access) = keys.workspace {
        let shown = mounts.iter().map(|mount| &mount.target).chain(&programs);
        let mount = workspace(plugin, access, &state, shown)?;
        variables.push(("STEADING_WORKSPACE".to_owned(), mount.target.to_string_lossy().into_owned()));
        mounts.push(mount);
    }
    let grants = Grants { allow: keys.allow.clone(), secrets: keys.secrets.clone() };
    let has_registries = keys.is_downloaded_at_start();
    let (sandbox, gate, placeholders, scratch) =
        start(plugin, Share { mounts, programs, grants, has_registries }).await?;

    variables.extend(placeholders);
    let mut command = sandbox::command_of(words(plugin).iter().map(|word| expand(word, &variables)));
    command.directory = folder.map(Into::into);
    if package(plugin).is_some() {
        command.shims =
            ["bin", "node_modules/.bin"].map(|folder| format!("{PACKAGE}/{folder}").into()).into();
        variables.push(("PYTHONPATH".into(), PACKAGE.into()));
    }
    let own: Vec<_> =
        keys.env.iter().map(|(name, value)| (name.clone(), expand(value, &variables))).collect();
    command.variables = [variables, own].concat();
    let (keeper, program, keeping) =
        Keeper::new(Ward { sandbox, command, state: (state, keys.state_bytes()) });
    context.keep(async move {
        keeping.await;
        drop(scratch);
    });
    let (output, input) = tokio::io::split(program);
    let transport = AsyncRwTransport::new_client(output, input).with_max_line_length(MESSAGE_BYTES);
    match Client::connect(transport, era).await {
        Ok(client) => Ok(Instance { client, gate, keeper: Some(keeper), _door: None }),
        Err(error)
            if matches!(
                error.downcast_ref(),
                Some(rmcp::service::ClientInitializeError::JsonRpcError(_))
            ) =>
        {
            Err(error)
        }
        Err(error) => Err(keeper.explain(error).await),
    }
}

/// In a sandbox that can read the user's registries, and has nothing else. The plugin itself cannot reach them.
pub async fn install(plugin: &Plugin) -> Result<()> {
    let Some((tool, wanted, folder)) = package(plugin).filter(|(.., folder)| !folder.exists()) else {
        return Ok(());
    };
    let draft = Scratch::new(&plugin.folder())?;
    let files = draft.path().join("package");
    fs_err::create_dir(&files)?;
    let mounts = vec![Mount::new(&files, PACKAGE, Access::Writable)];
    let share = Share { mounts, programs: Vec::new(), grants: Grants::default(), has_registries: true };
    let (sandbox, _gate, _, _scratch) = start(plugin, share).await?;
    let command = Command {
        variables: vec![("HOME".into(), "/tmp".into())],
        ..sandbox::command_of(["/bin/sh", "-ec", INSTALL, "sh", tool, wanted, PACKAGE])
    };
    let (mut said, mut input) = (Vec::new(), tokio::io::empty());
    let hear = |_, bytes: &[u8]| {
        crate::vendor::keep_end(&mut said, bytes, SHOWN_BYTES);
        Ok(())
    };
    let ended = tokio::time::timeout(INSTALL_TIMEOUT, sandbox.run_fed(command, &mut input, hear)).await;
    sandbox.stop().await;
    if ended.with_context(|| format!("{tool} timed out"))?? != Exit::Code(0) {
        bail!("could not install {wanted}: {}", String::from_utf8_lossy(&said).trim());
    }
    fs_err::create_dir_all(folder.parent().unwrap_or(&folder))?;
    // Another session may have been quicker.
    fs_err::rename(files, &folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error.into()) })
}

/// Also returns the variables that hold the placeholders.
async fn start(plugin: &Plugin, mut share: Share) -> Result<(Sandbox, Gate, Vec<(String, String)>, Scratch)> {
    let (Plugin { context, config, .. }, home) = (plugin, &plugin.context.home);
    let mut private = plugin.keys.private_hosts().map_err(anyhow::Error::msg)?;
    if share.has_registries {
        let upstream = Upstream::new(&config.upstream(&home.settings))?;
        for grant in Discovery::new(home.account.home.clone()).grants(&upstream).await.1 {
            match grant.effect {
                Effect::Private => private.extend(Host::parse(&grant.subject)),
                _ => share.grants.allow.extend(grant.subject.parse()),
            }
        }
    }
    let mut wiring = Wiring::for_plugin(home, config, &plugin.name, &share.grants, private)?;
    wiring.deny(&context.deny);
    let equipment =
        Provisions { home, config }.equip(Backend::Bwrap, None, Resources::of(&config.sandbox)).await?;
    let scratch = Scratch::new(&plugin.folder())?;
    let mut spec = home.bare_sandbox(equipment, &Storage::new(scratch.path().to_owned()))?;
    spec.lodger = Some(Lodger { programs: share.programs, home: STATE.into() });
    (spec.mounts, spec.overlays) = (share.mounts, true);
    spec.directory = spec.mounts[0].target.clone();
    let (proxy, gate, _) = wiring.open_for(&mut spec, home, &context.session)?;
    let mut sandbox = spec.launch_somehow()?.connect(&spec).await?;
    proxy.attend(sandbox.connections.take());
    Ok((sandbox, gate, spec.network.variables, scratch))
}

fn workspace<'a>(
    plugin: &Plugin,
    access: Workspace,
    state: &Path,
    mut shown: impl Iterator<Item = &'a PathBuf>,
) -> Result<Mount> {
    let Some(setting) = &plugin.context.setting else {
        // Only its tools are being listed.
        let empty = state.with_file_name("+empty");
        return Ok(
            fs_err::create_dir_all(&empty).map(|()| Mount::new(empty, "/workspace", Access::ReadOnly))?
        );
    };
    let copy = setting.copy.as_ref().ok_or_else(|| {
        problem(
            "only a copy in a bubblewrap sandbox can be shared as its `workspace`",
            "leave out --in-place, or the other back end",
        )
    })?;
    // The agent could change that, and so get what the plugin was granted.
    if let Some(inside) = shown.find(|path| path.starts_with(&setting.root)) {
        bail!("it has the `workspace`, so {} cannot be inside that", inside.display());
    }
    Ok(Mount::new(
        copy,
        &setting.root,
        if access == Workspace::Write { Access::Writable } else { Access::ReadOnly },
    ))
}

fn words(Plugin { keys, context, .. }: &Plugin) -> Vec<String> {
    let own = keys.command.is_empty().then(|| format!("{PACKAGE}/run"));
    let whole = |word: &String| match word.strip_prefix("~/") {
        Some(rest) => context.home.account.home.join(rest).to_string_lossy().into_owned(),
        None => word.clone(),
    };
    own.into_iter().chain(keys.command.iter().chain(&keys.arguments).map(whole)).collect()
}

/// Its tool, its name, and its folder on the host.
fn package(plugin: &Plugin) -> Option<(&'static str, &str, PathBuf)> {
    let named = [("npm", &plugin.keys.npm), ("pip", &plugin.keys.pip)];
    let (tool, wanted) = named.into_iter().find_map(|(tool, wanted)| Some((tool, wanted.as_deref()?)))?;
    let name = format!("{tool}-{:.16}", blake3::hash(wanted.as_bytes()).to_hex());
    Some((tool, wanted, super::packages(&plugin.context.home, &plugin.name).join(name)))
}

fn own_folder(plugin: &Plugin) -> Option<PathBuf> {
    let named = broker::configured_path(plugin.keys.folder.as_ref()?, &plugin.context.home.settings);
    Some(named.canonicalize().unwrap_or(named))
}
