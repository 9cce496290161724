//! An SFTP server on standard input and output, so that no image needs one. It runs as any command does.

use std::collections::HashMap;
use std::fs::{File, Metadata, OpenOptions, Permissions, ReadDir};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use russh_sftp::protocol::{
    self, Attrs, Data, FileAttributes, Handle, Name, OpenFlags, SftpHandle, Status, StatusCode,
};
use russh_sftp::server::{Handler, StatusReply};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

/// Clients take no larger packet.
const READ_BYTES: u32 = 255 << 10;
const NAMES_AT_ONCE: usize = 100;

struct Server {
    files: HashMap<SftpHandle, File>,
    folders: HashMap<SftpHandle, ReadDir>,
    handles: u64,
    /// Dropped with the server, when its input ends.
    _serving: oneshot::Sender<()>,
}

struct Failure(StatusReply);

pub(crate) async fn serve() -> anyhow::Result<()> {
    let input = pipe::Receiver::from_owned_fd(rustix::io::dup(io::stdin())?)?;
    let output = pipe::Sender::from_owned_fd(rustix::io::dup(io::stdout())?)?;
    let (_serving, ended) = oneshot::channel();
    let server = Server { files: HashMap::new(), folders: HashMap::new(), handles: 0, _serving };
    russh_sftp::server::run(tokio::io::join(input, output), server).await;
    let _ = ended.await;
    Ok(())
}

impl Server {
    fn new_handle(&mut self) -> SftpHandle {
        self.handles += 1;
        self.handles.to_string().into()
    }

    fn file(&self, handle: &SftpHandle) -> io::Result<&File> {
        self.files.get(handle).ok_or(ErrorKind::InvalidInput.into())
    }
}

impl Handler for Server {
    type Error = Failure;

    fn unimplemented(&self) -> Failure {
        Failure(StatusCode::OpUnsupported.into())
    }

    async fn open(
        &mut self,
        id: u32,
        name: String,
        flags: OpenFlags,
        wanted: FileAttributes,
    ) -> Result<Handle, Failure> {
        let file = OpenOptions::from(flags).mode(wanted.permissions.unwrap_or(0o666)).open(name)?;
        let handle = self.new_handle();
        self.files.insert(handle.clone(), file);
        Ok(Handle { id, handle })
    }

    async fn close(&mut self, id: u32, handle: SftpHandle) -> Result<Status, Failure> {
        self.files.remove(&handle);
        self.folders.remove(&handle);
        done(id, Ok(()))
    }

    async fn read(&mut self, id: u32, handle: SftpHandle, offset: u64, length: u32) -> Result<Data, Failure> {
        let mut data = vec![0; length.min(READ_BYTES) as usize];
        match self.file(&handle)?.read_at(&mut data, offset)? {
            0 => Err(Failure(StatusCode::Eof.into())),
            length => {
                data.truncate(length);
                Ok(Data { id, data })
            }
        }
    }

    async fn write(
        &mut self,
        id: u32,
        handle: SftpHandle,
        offset: u64,
        data: Vec<u8>,
    ) -> Result<Status, Failure> {
        done(id, self.file(&handle)?.write_all_at(&data, offset))
    }

    async fn stat(&mut self, id: u32, path: String) -> Result<Attrs, Failure> {
        Ok(Attrs { id, attrs: attributes(&std::fs::metadata(path)?) })
    }

    async fn lstat(&mut self, id: u32, path: String) -> Result<Attrs, Failure> {
        Ok(Attrs { id, attrs: attributes(&std::fs::symlink_metadata(path)?) })
    }

    async fn fstat(&mut self, id: u32, handle: SftpHandle) -> Result<Attrs, Failure> {
        Ok(Attrs { id, attrs: attributes(&self.file(&handle)?.metadata()?) })
    }

    async fn setstat(&mut self, id: u32, path: String, wanted: FileAttributes) -> Result<Status, Failure> {
        if let Some(size) = wanted.size {
            File::options().write(true).open(&path)?.set_len(size)?;
        }
        done(id, change(&path, &wanted))
    }

    async fn fsetstat(
        &mut self,
        id: u32,
        handle: SftpHandle,
        wanted: FileAttributes,
    ) -> Result<Status, Failure> {
        let file = self.file(&handle)?;
        wanted.size.map_or(Ok(()), |size| file.set_len(size))?;
        done(id, change(&format!("/proc/self/fd/{}", file.as_raw_fd()), &wanted))
    }

    async fn opendir(&mut self, id: u32, path: String) -> Result<Handle, Failure> {
        let handle = self.new_handle();
        self.folders.insert(handle.clone(), std::fs::read_dir(path)?);
        Ok(Handle { id, handle })
    }

    async fn readdir(&mut self, id: u32, handle: SftpHandle) -> Result<Name, Failure> {
        let describe = |entry: std::fs::DirEntry| {
            Some(protocol::File::new(
                entry.file_name().to_string_lossy(),
                attributes(&entry.metadata().ok()?),
            ))
        };
        let entries = self.folders.get_mut(&handle).into_iter().flatten().flatten();
        let files: Vec<_> = entries.filter_map(describe).take(NAMES_AT_ONCE).collect();
        if files.is_empty() { Err(Failure(StatusCode::Eof.into())) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, name: String) -> Result<Status, Failure> {
        done(id, std::fs::remove_file(name))
    }

    async fn mkdir(&mut self, id: u32, path: String, wanted: FileAttributes) -> Result<Status, Failure> {
        done(id, std::fs::DirBuilder::new().mode(wanted.permissions.unwrap_or(0o777)).create(path))
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Result<Status, Failure> {
        done(id, std::fs::remove_dir(path))
    }

    /// The last name need not exist yet.
    async fn realpath(&mut self, id: u32, path: String) -> Result<Name, Failure> {
        let path = Path::new(".").join(path);
        let real = path.canonicalize().or_else(|error| match (path.parent(), path.file_name()) {
            (Some(folder), Some(name)) => folder.canonicalize().map(|folder| folder.join(name)),
            _ => Err(error),
        })?;
        Ok(named(id, &real))
    }

    async fn rename(&mut self, id: u32, old: String, new: String) -> Result<Status, Failure> {
        done(id, std::fs::rename(old, new))
    }

    async fn readlink(&mut self, id: u32, path: String) -> Result<Name, Failure> {
        Ok(named(id, &std::fs::read_link(path)?))
    }

    /// OpenSSH sends these two in the opposite order to the draft's, and other clients follow it.
    async fn symlink(&mut self, id: u32, destination: String, link: String) -> Result<Status, Failure> {
        done(id, std::os::unix::fs::symlink(destination, link))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => StatusCode::NoSuchFile,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => StatusCode::PermissionDenied,
            _ => StatusCode::Failure,
        };
        Self(code.with_message(error.to_string()))
    }
}

impl From<Failure> for StatusReply {
    fn from(Failure(reply): Failure) -> Self {
        reply
    }
}

fn done(id: u32, result: io::Result<()>) -> Result<Status, Failure> {
    result?;
    Ok(Status { id, status_code: StatusCode::Ok, error_message: String::new(), language_tag: String::new() })
}

fn named(id: u32, path: &Path) -> Name {
    Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] }
}

/// The library would call a symlink a regular file.
fn attributes(metadata: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(metadata.mode()), ..metadata.into() }
}

/// Owners are left alone: the client's mean nothing here.
fn change(path: &str, wanted: &FileAttributes) -> io::Result<()> {
    wanted
        .permissions
        .map_or(Ok(()), |mode| std::fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)))?;
    let Some((read, written)) = wanted.atime.zip(wanted.mtime) else { return Ok(()) };
    let [last_access, last_modification] =
        [read, written].map(|time| Timespec { tv_sec: time.into(), tv_nsec: 0 });
    Ok(rustix::fs::utimensat(CWD, path, &Timestamps { last_access, last_modification }, AtFlags::empty())?)
}
