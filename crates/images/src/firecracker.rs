//! Installing a release of Firecracker.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use sandbox::vm::arch;
use serde::Deserialize;
use url::Url;

use crate::Downloads;
use crate::archive::Sha256;
use crate::download::Wanted;

const MOST_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Release {
    url: String,
    sha256: String,
}

impl Default for Release {
    fn default() -> Self {
        Self { url: arch::FIRECRACKER_URL.into(), sha256: arch::FIRECRACKER_SHA256.into() }
    }
}

impl Release {
    pub async fn install(&self, downloads: &Downloads, target: &Path) -> Result<()> {
        let url = Url::parse(&self.url).context("vm.release.url is not a URL")?;
        let Sha256(sha256) = format!("sha256:{}", self.sha256)
            .try_into()
            .ok()
            .context("vm.release.sha256 is not 64 hex digits")?;
        let wanted = Wanted { label: "Downloading Firecracker", sha256: &sha256, most_bytes: MOST_BYTES };
        let file = downloads
            .fetch(wanted, async |headers| downloads.upstream.get(&url, headers, &url).await)
            .await?;
        downloads.forget(&sha256);

        let mut archive = tar::Archive::new(tree::decompressed(file)?);
        let is_executable =
            |name: &str| name.starts_with("firecracker-") && name.ends_with(arch::FIRECRACKER_ENDING);
        let mut entries = archive.entries()?.map_while(Result::ok);
        let found = entries.find(|entry| {
            String::from_utf8_lossy(&entry.path_bytes()).rsplit('/').next().is_some_and(is_executable)
        });
        let mut executable = found.context("the release holds no Firecracker for this processor")?;
        let folder = target.parent().unwrap_or(target);
        fs_err::create_dir_all(folder)?;
        let open = |path: &Path| std::fs::File::options().write(true).create_new(true).mode(0o755).open(path);
        let mut draft = tempfile::Builder::new().make_in(folder, open)?;
        std::io::copy(&mut executable, &mut draft)?;
        draft.as_file().sync_data()?;
        Ok(draft.into_temp_path().persist(target)?)
    }
}
