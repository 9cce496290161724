//! An image as an archive of `docker save`'s, which `image import` and container engines take.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use ring::digest::{self, SHA256};
use sandbox::Image;
use serde_json::json;
use tree::Packer;

use crate::download::hex;
use crate::draft::Hashed;
use crate::shelf;

pub fn export(image: &Image, name: &str, sink: impl Write) -> Result<()> {
    let (root, mut owners) = (image.root(), HashMap::new());
    for (name, user, group, mode) in shelf::owners(image)? {
        owners.insert(
            fs_err::symlink_metadata(root.join(OsString::from_vec(name)))?.ino(),
            (user, group, mode),
        );
    }
    // An archive needs each size in advance.
    let mut layer = tempfile::tempfile_in(&image.folder)?;
    let mut packer = Packer::new(BufWriter::new(&layer));
    packer.owners = Some(owners);
    packer.add(&root, "".as_ref(), &|_, _| true)?;
    packer.finish()?;
    let length = layer.stream_position()?;
    layer.rewind()?;

    let mut archive = tar::Builder::new(sink);
    let mut add = |name: &str, length: u64, content: &mut dyn io::Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(length);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, content)
    };
    let mut layer = Hashed(layer, digest::Context::new(&SHA256));
    add("layer.tar", length, &mut layer)?;
    let variables: Vec<_> = image.environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let config = json!({
        "architecture": sandbox::vm::arch::NAME,
        "os": "linux",
        "config": { "Env": variables },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", hex(layer.1.finish()))] },
    });
    let tag = name.to_lowercase() + if name.contains(':') { "" } else { ":latest" };
    let manifest = json!([{ "Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"] }]);
    for (name, text) in [("config.json", config.to_string()), ("manifest.json", manifest.to_string())] {
        add(name, text.len() as u64, &mut text.as_bytes())?;
    }
    Ok(archive.into_inner()?.flush()?)
}
