//! What is added to an image so that it works as a sandbox. A failure is only a warning: on a full disk,
//! the work must still be fetched.

use std::io;
use std::path::{Path, PathBuf};

use wire::ImageSetup;
use wire::system::{BUNDLES, GIT_IDENTITY, IMAGE_BUNDLE, IMAGE_HOME, name_files};

const APT_SETTINGS: &str = "/etc/apt/apt.conf.d/steading";

#[derive(Clone, Default)]
pub(crate) struct Furnishing {
    pub(crate) written: Vec<PathBuf>,
    pub(crate) warning: Option<String>,
}

impl Furnishing {
    /// What is the same in every sandbox, and so can be part of a snapshot.
    pub(crate) fn common() -> Self {
        let mut furnishing = Self::default();
        let apt = format!("APT::Sandbox::User \"root\"; Acquire::https::CaInfo \"{IMAGE_BUNDLE}\";\n");
        for (path, text) in name_files().into_iter().chain([(APT_SETTINGS, apt)]) {
            furnishing.put(path, |path| fs_err::write(path, text));
        }
        for bundle in BUNDLES {
            furnishing.put(bundle, |path| fs_err::os::unix::fs::symlink(IMAGE_BUNDLE, path));
        }
        furnishing.put_default(GIT_IDENTITY.0, GIT_IDENTITY.1);
        let _ = std::fs::create_dir_all(IMAGE_HOME);
        furnishing
    }

    pub(crate) fn add(&mut self, setup: &ImageSetup) {
        self.put(IMAGE_BUNDLE, |path| fs_err::write(path, &setup.bundle));
        setup.defaults.iter().for_each(|(path, text)| self.put_default(path, text));
    }

    fn put_default(&mut self, path: impl AsRef<Path>, text: &str) {
        if path.as_ref().symlink_metadata().is_err() {
            self.put(path, |path| fs_err::write(path, text));
        }
    }

    fn put(&mut self, path: impl AsRef<Path>, create: impl FnOnce(&Path) -> io::Result<()>) {
        let path = path.as_ref();
        // It may be a link to anywhere.
        let _ = std::fs::remove_file(path);
        if let Err(error) = path.parent().map_or(Ok(()), fs_err::create_dir_all).and_then(|()| create(path)) {
            self.warning =
                Some(format!("the image could not be fitted out, so its network may not work: {error}"));
        }
        self.written.push(path.to_owned());
    }
}
