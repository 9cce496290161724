//! The suites that `scripts/fuzz` runs. An input's first byte picks a target, which panics where a promise is broken.

mod guest;

use std::path::Path;

pub struct Suite(&'static [Target]);

/// With valid inputs to start from.
struct Target(fn(&[u8]), &'static [&'static [u8]]);

/// The broker's parsers.
pub const PARSERS: Suite = Suite(&[
    Target(broker::fuzz::rules, &[b"GET,POST https://a.test:8443/v1/*/%2f**"]),
    Target(
        broker::fuzz::push,
        &[b"00631111111111111111111111111111111111111111 1111111111111111111111111111111111111111 refs/heads/a\x000000"],
    ),
    Target(broker::fuzz::scrubbing, &[b"\x03s3%2Fcr%25et%2B\\\"\0czMvY3IlZXQrIg=="]),
    Target(broker::fuzz::websocket, &[b"\x01\x03s3/\x89\x00\x80\x07cr%et+\""]),
]);

/// A guest that has been taken over, against the host's end of the link.
pub const GUEST: Suite = Suite(&[
    Target(guest::multiplexing, &[b"\0\0\0\x01\0\0\0\x02\0\0\0\x0c\0\0\0\0\x07\"Proxy\"\0\x02\0\x01\0\0\0\0\0\0\0\x05"]),
    Target(guest::lifeline, &[b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02hi"]),
    Target(
        guest::connection,
        &[
            b"\"Proxy\"\nGET http://a.test/x?y HTTP/1.1\r\nHost: a.test\r\nAuthorization: Basic dTpw\r\n\r\n",
            b"\"Proxy\"\nCONNECT a.test:80 HTTP/1.1\r\n\r\nPOST /r.git/git-receive-pack HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4\r\n\r\n0000",
            b"{\"Direct\":{\"host\":\"a.test\",\"port\":80}}\nPRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x03\x01\x05\0\0\0\x01\x82\x86\x84",
            b"{\"Ports\":\"a.test\"}\n",
        ],
    ),
    Target(
        guest::checkpoint,
        &[
            b"{\"File\":[\"a/b\",\"file\"]}\n=text\n{\"File\":[\"l\",\"symlink\"]}\n=../../kept\n{\"Deleted\":\"c\"}\n\"End\"",
            b"{\"Output\":\"o/../p\"}\n=text\n{\"LeftOut\":\".git\"}\n{\"CommitsLost\":{\"repository\":0,\"reason\":\"\"}}\n\"End\"",
        ],
    ),
    Target(guest::copy, &[b"5 item\n2 item/l ../..\n0 item/l/kept\n1 item/h ../kept\n0 item/h\n5 item/d\n0 item/d/.git"]),
]);

impl Suite {
    pub fn run(&self, data: &[u8]) {
        if let Some((choice, input)) = data.split_first() {
            self.0[usize::from(*choice) % self.0.len()].0(input);
        }
    }

    /// Puts the valid inputs into a fuzzer's corpus.
    pub fn sow(&self, corpus: &Path) -> std::io::Result<()> {
        self.seeds()
            .enumerate()
            .try_for_each(|(n, seed)| fs_err::write(corpus.join(format!("seed-{n}")), seed))
    }

    fn seeds(&self) -> impl Iterator<Item = Vec<u8>> {
        (0..)
            .zip(self.0)
            .flat_map(|(choice, target)| target.1.iter().map(move |seed| [&[choice][..], seed].concat()))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn mutations_of_valid_input_break_nothing() {
        let mut random = fastrand::Rng::with_seed(6);
        for (suite, rounds) in [(super::PARSERS, 2000), (super::GUEST, 40)] {
            for seed in suite.seeds().flat_map(|seed| std::iter::repeat_n(seed, rounds)) {
                let mut data = seed.clone();
                for _ in 0..random.usize(0..4) {
                    let byte = if random.bool() { random.u8(..) } else { seed[random.usize(..seed.len())] };
                    let at = random.usize(1..data.len());
                    match random.u8(..3) {
                        0 => data[at] = byte,
                        1 => data.insert(at, byte),
                        _ => drop(data.remove(at)),
                    }
                }
                suite.run(&data);
            }
        }
    }
}
