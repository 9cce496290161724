//! Joins a program's input and output to a connection.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};

use anyhow::Result;

/// For a port on loopback.
pub(crate) fn main(port: &str) -> Result<()> {
    let connection = TcpStream::connect((Ipv4Addr::LOCALHOST, port.parse()?))?;
    connection.set_nodelay(true)?;
    relay(BufReader::new(connection))
}

pub(crate) fn relay(mut answer: BufReader<TcpStream>) -> Result<()> {
    let mut connection = answer.get_ref().try_clone()?;
    // Not the standard library's output, which holds bytes back until a line ends.
    let mut output = std::fs::File::from(rustix::io::dup(io::stdout())?);
    let upload = std::thread::spawn(move || {
        pass(&mut io::stdin().lock(), &mut connection).and_then(|()| connection.shutdown(Shutdown::Write))
    });
    pass(&mut answer, &mut output)?;
    // The caller sees the end of the answer, and can still finish writing what nobody will read.
    drop(output);
    rustix::stdio::dup2_stdout(std::fs::File::open("/dev/null")?)?;
    let _ = upload.join();
    Ok(())
}

/// Not `io::copy`: it would splice, which keeps a pipe locked while it waits for the socket.
pub(crate) fn pass(source: &mut impl BufRead, sink: &mut impl Write) -> io::Result<()> {
    while let piece @ [_, ..] = source.fill_buf()? {
        sink.write_all(piece)?;
        let length = piece.len();
        source.consume(length);
    }
    Ok(())
}
