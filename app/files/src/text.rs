//! Text files as editors save them.

use std::io::Result;

use crate::refuse;

/// Decodes UTF-8, UTF-16 or UTF-32, and drops the byte-order mark.
pub fn decode_text(label: &str, bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [0xff, 0xfe, 0, 0, rest @ ..] => utf32(rest, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, rest @ ..] => utf32(rest, u32::from_be_bytes),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ if bytes.contains(&0) => unmarked_utf16(bytes),
        _ => return utf8(label, bytes),
    };
    match text {
        Some(text) if !text.contains('\0') => Ok(text),
        _ => refuse(format!("{label} is not text; save it as UTF-8")),
    }
}

fn utf8(label: &str, bytes: &[u8]) -> Result<String> {
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        // Legacy code pages cannot be told apart, and a wrong guess would change the text.
        Err(error) => {
            let before = &bytes[..error.valid_up_to()];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            refuse(format!(
                "{label}, line {line}: byte {:#04x} is not UTF-8; save the file as UTF-8 or UTF-16",
                bytes[before.len()]
            ))
        }
    }
}

/// Spaces, line ends and Latin letters show the byte order: their high byte is zero.
fn unmarked_utf16(bytes: &[u8]) -> Option<String> {
    let zeros = |first| {
        let halves = bytes.iter().skip(first).step_by(2);
        halves.filter(|&&byte| byte == 0).count()
    };
    match (zeros(0), zeros(1)) {
        (even, odd) if odd > 4 * even && odd * 32 > bytes.len() => utf16(bytes, u16::from_le_bytes),
        (even, odd) if even > 4 * odd && even * 32 > bytes.len() => {
            utf16(bytes, u16::from_be_bytes)
        }
        _ => None,
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (units, []) = bytes.as_chunks() else {
        return None;
    };
    char::decode_utf16(units.iter().copied().map(unit))
        .map(|decoded| decoded.ok())
        .collect()
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> Option<String> {
    let (units, []) = bytes.as_chunks() else {
        return None;
    };
    units.iter().map(|&c| char::from_u32(unit(c))).collect()
}
