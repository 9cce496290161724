//! The link between the host and a guest, and the messages on it. It holds no policy.
//!
//! Every stream starts with one [`Open`] message, which says what the rest of it carries.

pub mod checkpoint;
pub mod conversation;
pub mod frame;
pub mod lifeline;
pub mod limits;
pub mod link;
pub mod machine;
pub mod network;
pub mod path;
pub mod pod;
pub mod process;
pub mod system;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The first message of a stream that the host opens.
#[derive(Debug, Serialize, Deserialize)]
pub enum Open {
    /// Always the link's first stream; a machine that is restored with its processes gets a second. Answered with warnings, which are usually none.
    Setup(Setup),
    /// Then raw input one way, and frames of output and a [`process::Exit`] the other.
    Exec(process::Command),
    /// The same with nobody attached. Answered with the job's id, or with why it did not start.
    Detach(process::Command),
    /// As `Exec`, for a job: its output from this offset on, or else its screen and what follows. It ends with
    /// the host's input.
    Watch {
        process: process::Id,
        from: Option<u64>,
    },
    /// Answered with a [`process::Census`].
    Census,
    Signal {
        process: process::Id,
        signal: i32,
    },
    /// Nobody reads this output any more. The program finds its pipe closed.
    HangUp {
        process: process::Id,
        channel: frame::Channel,
    },
    Resize {
        process: process::Id,
        size: process::TerminalSize,
    },
    /// Then [`conversation::Request`]s from the agent and [`conversation::Response`]s from the host.
    Agent(conversation::Task),
    /// Ends every process but the guest. Answered with an [`Ack`].
    Quiesce,
    /// Answered with an [`Ack`], once a machine's files are on its disk.
    Flush,
    /// A machine has stood still, and needs the time. Answered with an [`Ack`].
    Wake(machine::Machine),
    /// Answered with an [`Ack`], and then carries the connection's bytes.
    Connect(network::Listener),
    /// Answered with a new port on loopback. Then it is a link of its own, with a stream for each connection there.
    Door,
    /// Then a [`checkpoint::Replacement`] and its content for each file, and `None`. Answered with an [`Ack`] each.
    Update {
        root: OsString,
    },
    /// Then a copy of something called `name`, as a tar stream. Answered with an [`Ack`].
    Put {
        place: OsString,
        name: Option<OsString>,
    },
    /// Answered with a copy of this, as a tar stream.
    Take(OsString),
    /// Then [`checkpoint::Known`] from the host, and [`checkpoint::Found`] from the guest.
    Checkpoint(checkpoint::Survey),
    Deliver(machine::Delivery),
    /// Answered with a tar stream of the root file system.
    Export,
}

pub type Ack = Result<(), String>;

/// What every process of the sandbox starts from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    /// `None` on the back end that isolates nothing.
    pub confinement: Option<Confinement>,
    /// The places on loopback that rules name, each with its host as the rule has it. Inside, they lead
    /// to the broker.
    pub forwarded: Vec<(String, std::net::SocketAddr)>,
    /// Set where the broker itself listens on the sandbox's loopback. Otherwise the guest relays.
    pub proxy_port: Option<u16>,
    /// The words that run the guest inside.
    pub guest: Vec<String>,
    /// Set where the root is an image's, and commands run as its root user.
    pub image: Option<ImageSetup>,
    pub machine: Option<machine::Machine>,
    pub pod: Option<pod::Volume>,
    /// With a list, no other program can be started.
    pub executables: Option<Vec<String>>,
}

/// What the guest adds to an image.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImageSetup {
    /// The certificates to trust, in PEM.
    pub bundle: String,
    /// Paths and texts. A file that the image has stays.
    pub defaults: Vec<(OsString, String)>,
}

/// Words as a shell would need them.
pub fn shell_line(words: &[String]) -> String {
    words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect::<Vec<_>>().join(" ")
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Confinement {
    pub memory_bytes: u64,
    /// Threads count as processes, as they do for the kernel.
    pub processes: u64,
}
