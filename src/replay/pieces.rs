//! Reads a file piece by piece, in bounded memory and without reading its holes.

use super::format::PIECE_LEN;
use nix::unistd::{Whence, lseek};
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Gives each piece of data within `offsets` to `take`, with its offset.
pub fn for_each_piece(
    file: &File,
    offsets: Range<u64>,
    mut take: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut offset, mut buffer) =
        (offsets.start, vec![0; offsets.end.saturating_sub(offsets.start).min(PIECE_LEN as u64) as usize]);
    // The seek fails once only a hole is left.
    while let Some(start) =
        lseek(file, offset as i64, Whence::SeekData).ok().filter(|&start| (start as u64) < offsets.end)
    {
        let wanted = buffer.len().min((offsets.end - start as u64) as usize);
        let len = file.read_at(&mut buffer[..wanted], start as u64)?;
        if len == 0 {
            break;
        }
        take(start as u64, &buffer[..len])?;
        offset = start as u64 + len as u64;
    }
    Ok(())
}

/// The XXH3 hash of a file that has just been opened.
pub fn hash_of(file: &File) -> io::Result<u64> {
    let (mut hasher, mut reader) =
        (twox_hash::XxHash3_64::new(), BufReader::with_capacity(PIECE_LEN / 2, file));
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.write(bytes);
        let len = bytes.len();
        reader.consume(len);
    }
    Ok(hasher.finish())
}
