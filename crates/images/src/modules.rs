//! A kernel's modules, decompressed and indexed. A package has no index: `depmod` would make it later.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::endian::AnyEndian;
use tree::Tree;

/// A VM has no use for the drivers of real devices, which are most of a general kernel.
const WANTED: &[&str] = &[
    "block",
    "crypto",
    "fs",
    "lib",
    "mm",
    "net",
    "drivers/virtio",
    "drivers/block/loop",
    "drivers/block/virtio_blk",
    "drivers/char/virtio_console",
    "drivers/net/dummy",
    "drivers/net/macvlan",
    "drivers/net/tun",
    "drivers/net/veth",
];

pub(crate) struct Modules {
    folder: PathBuf,
    /// By name: the modules that each needs.
    needs: BTreeMap<String, Vec<String>>,
}

impl Modules {
    /// Writes each wanted module below `root` to `folder`, under its bare name, and then the index.
    pub(crate) fn extract(package: &Tree, root: &Path, folder: PathBuf) -> Result<Self> {
        fs_err::create_dir(&folder)?;
        let (mut modules, mut aliases, mut pending) =
            (Self { folder, needs: BTreeMap::new() }, Vec::new(), vec![root.to_owned()]);
        while let Some(path) = pending.pop() {
            let below = path.strip_prefix(root)?.to_string_lossy();
            let Some((stem, _)) = below.split_once(".ko") else {
                pending.extend(package.list(&path));
                continue;
            };
            if !WANTED.iter().any(|wanted| Path::new(stem).starts_with(wanted)) {
                continue;
            }
            let (name, mut content) = (plain(stem.rsplit('/').next().unwrap_or(stem)), Vec::new());
            tree::decompressed(package.read(&path)?)?.read_to_end(&mut content)?;
            let facts = facts(&content).with_context(|| format!("the module {name} is damaged"))?;
            let values = |key| facts.split('\0').filter_map(move |fact| fact.strip_prefix(key));
            let needs = values("depends=").flat_map(|list| list.split_terminator(','));
            modules.needs.insert(name.clone(), needs.map(plain).collect());
            let own =
                values("alias=").filter(|alias| !alias.contains(['*', ' '])).map(plain).chain([name.clone()]);
            aliases.extend(own.map(|alias| (alias, name.clone())));
            fs_err::write(modules.folder.join(name), content)?;
        }
        let line =
            |(alias, name): &(String, String)| format!("{alias} {}\n", modules.in_order(&[name]).join(" "));
        fs_err::write(
            modules.folder.join(wire::machine::MODULE_INDEX),
            aliases.iter().map(line).collect::<String>(),
        )?;
        Ok(modules)
    }

    /// Fills `folder` with these and what they need, named so that they sort in the order of loading.
    pub(crate) fn link_in_order(&self, names: &[&str], folder: &Path) -> Result<()> {
        fs_err::create_dir(folder)?;
        let link =
            |(n, name)| fs_err::hard_link(self.folder.join(name), folder.join(format!("{n:02}-{name}")));
        Ok(self.in_order(names).into_iter().enumerate().try_for_each(link)?)
    }

    /// Each comes after what it needs. A name that is no module is built in, or absent.
    fn in_order(&self, names: &[&str]) -> Vec<&str> {
        fn visit<'a>(modules: &'a Modules, name: &str, seen: &mut Vec<&'a str>, order: &mut Vec<&'a str>) {
            if let Some((name, needs)) = modules.needs.get_key_value(name).filter(|_| !seen.contains(&name)) {
                seen.push(name);
                needs.iter().for_each(|needed| visit(modules, needed, seen, order));
                order.push(name);
            }
        }
        let (mut seen, mut order) = (Vec::new(), Vec::new());
        names.iter().for_each(|name| visit(self, name, &mut seen, &mut order));
        order
    }
}

/// The kernel takes `-` and `_` for the same.
fn plain(name: &str) -> String {
    name.replace('-', "_")
}

fn facts(module: &[u8]) -> Result<String> {
    let elf = ElfBytes::<AnyEndian>::minimal_parse(module)?;
    let section = elf.section_header_by_name(".modinfo")?.context("it has no .modinfo")?;
    Ok(String::from_utf8_lossy(elf.section_data(&section)?.0).into_owned())
}
