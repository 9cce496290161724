//! Layers, kernels and modules do not say by their names how they are compressed.

use std::io::{self, BufRead, BufReader, Read};

const BUFFER_BYTES: usize = 256 << 10;

/// The content of `source`, whether it is plain, or in gzip, zstd, xz or the kernel's kind of LZ4.
pub fn decompressed<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(source)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(source, true)),
        [0x02, 0x21, 0x4c, 0x18, ..] => Box::new(lz4_flex::frame::FrameDecoder::new(source)),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => {
            return Err(io::Error::other("bzip2 is not supported; decompress it first"));
        }
        _ => Box::new(source),
    })
}
