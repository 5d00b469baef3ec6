//! Loads a library by the rules that phones are reported to have: two page-aligned segments, three
//! kinds of relocation, and every strong import present.

use core::ffi::CStr;
use core::slice;

use bytemuck::Pod;
use hexagon_sdk_sys::{AEE_ENOSUCHSYMBOL, AEE_EUNABLETOLOAD, remote_arg};

use crate::linux::{self, PAGE};
use crate::services;

/// A library's `*_handle_invoke`.
pub type Entry = unsafe extern "C" fn(u64, u32, *mut remote_arg) -> i32;

const ENTRY: &[u8] = b"heterovdiff_skel_handle_invoke";
const DSP_PAGE: usize = 4096;

const PT_LOAD: usize = 1;
const PT_DYNAMIC: usize = 2;
const PF_READ_EXECUTE: usize = 5;
const PF_READ_WRITE: usize = 6;
const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const R_HEX_GLOB_DAT: usize = 33;
const R_HEX_JMP_SLOT: usize = 34;
const R_HEX_RELATIVE: usize = 35;
const STB_WEAK: usize = 2;

unsafe extern "C" {
    /// Present if a library was linked into the guest, which then loads none.
    #[linkage = "extern_weak"]
    safe static heterovdiff_skel_handle_invoke: Option<Entry>;
}

/// The entry of the library in `file`, or the code that a phone's loader gives.
pub fn load(file: Option<i32>, bytes: usize) -> Result<Entry, u32> {
    if let Some(entry) = heterovdiff_skel_handle_invoke {
        return Ok(entry);
    }
    let image = file
        .and_then(|file| read_whole(file, bytes))
        .and_then(Image::place);
    let mut image = image.ok_or(AEE_EUNABLETOLOAD)?;
    image.relocate().ok_or(AEE_EUNABLETOLOAD)?;
    let entry = image.export(ENTRY).ok_or(AEE_ENOSUCHSYMBOL)?;
    image.seal();
    // SAFETY: FastRPC fixes the type of the symbol of this name.
    Ok(unsafe { core::mem::transmute::<usize, Entry>(entry) })
}

fn zeroed(bytes: usize) -> Option<&'static mut [u8]> {
    // SAFETY: the pages are new, and are never unmapped.
    Some(unsafe { slice::from_raw_parts_mut(linux::map(bytes, None).ok()?, bytes) })
}

fn read_whole(file: i32, bytes: usize) -> Option<&'static [u8]> {
    let contents = zeroed(bytes)?;
    (linux::read(file, contents) == Ok(bytes)).then_some(contents)
}

fn field<T: Pod>(bytes: &[u8], offset: usize) -> Option<T> {
    let bytes = bytes.get(offset..)?.get(..size_of::<T>())?;
    Some(bytemuck::pod_read_unaligned(bytes))
}

/// A library in memory.
struct Image {
    bytes: &'static mut [u8],
    data_start: usize,
    dynamic: usize,
}

impl Image {
    fn place(file: &[u8]) -> Option<Self> {
        // 32 bits, little-endian, a shared object, for Hexagon.
        if !file.starts_with(b"\x7fELF\x01\x01") || field::<[u16; 2]>(file, 16)? != [3, 164] {
            return None;
        }
        let (table, count) = (field::<usize>(file, 28)?, field::<u16>(file, 44)?);
        let of_kind = |kind: usize| {
            let headers = (0..count.into())
                .filter_map(move |index: usize| field::<[usize; 8]>(file, table + 32 * index));
            headers.filter(move |header| header[0] == kind)
        };
        let mut loads = of_kind(PT_LOAD);
        let (Some(text), Some(data), None) = (loads.next(), loads.next(), loads.next()) else {
            return None;
        };
        // QEMU retranslates a page of code whenever it is written, so data starts a page of its own.
        let (data_start, end) = (data[2], data[2].checked_add(data[5])?);
        let padding = data_start.wrapping_neg() % PAGE;
        let bytes = &mut zeroed(end.checked_add(padding)?)?[padding..];
        for ([_, offset, address, _, stored, _, flags, _], wanted) in
            [(text, PF_READ_EXECUTE), (data, PF_READ_WRITE)]
        {
            if flags != wanted || (offset | address) % DSP_PAGE != 0 {
                return None;
            }
            let place = bytes.get_mut(address..)?.get_mut(..stored)?;
            place.copy_from_slice(file.get(offset..)?.get(..stored)?);
        }
        Some(Self {
            bytes,
            data_start,
            dynamic: of_kind(PT_DYNAMIC).next()?[2],
        })
    }

    fn base(&self) -> usize {
        self.bytes.as_ptr() as usize
    }

    fn tag(&self, wanted: usize) -> Option<usize> {
        let places = (self.dynamic..).step_by(8);
        let entries = places.map_while(|at| field::<[usize; 2]>(self.bytes, at));
        let mut entries = entries.take_while(|[tag, _]| *tag != 0);
        entries.find_map(|[tag, value]| (tag == wanted).then_some(value))
    }

    /// A symbol's name, its address if it is defined here, and whether it is weak.
    fn symbol(&self, index: usize) -> Option<(&[u8], Option<usize>, bool)> {
        let [name, value, _, details] =
            field::<[usize; 4]>(self.bytes, self.tag(DT_SYMTAB)? + 16 * index)?;
        let name =
            CStr::from_bytes_until_nul(self.bytes.get(self.tag(DT_STRTAB)? + name..)?).ok()?;
        let address = (details >> 16 != 0).then(|| self.base() + value);
        Some((name.to_bytes(), address, details >> 4 & 0xF == STB_WEAK))
    }

    fn export(&self, wanted: &[u8]) -> Option<usize> {
        let count = field(self.bytes, self.tag(DT_HASH)? + 4)?;
        let mut symbols = (0..count).filter_map(|index| self.symbol(index));
        symbols.find(|(name, ..)| *name == wanted)?.1
    }

    fn relocate(&mut self) -> Option<()> {
        for (table, size) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
            let (table, size) = (self.tag(table).unwrap_or(0), self.tag(size).unwrap_or(0));
            for at in (table..table + size).step_by(12) {
                let [target, info, addend] = field::<[usize; 3]>(self.bytes, at)?;
                let value = match info & 0xFF {
                    R_HEX_RELATIVE => self.base(),
                    R_HEX_GLOB_DAT | R_HEX_JMP_SLOT => {
                        let (name, own, is_weak) = self.symbol(info >> 8)?;
                        own.or(services::find(name)).or(is_weak.then_some(0))?
                    }
                    _ => return None,
                };
                let word = self.bytes[self.data_start..]
                    .get_mut(target.checked_sub(self.data_start)?..)?;
                word.get_mut(..4)?
                    .copy_from_slice(&value.wrapping_add(addend).to_le_bytes());
            }
        }
        Some(())
    }

    fn seal(self) {
        let padding = self.base() % PAGE;
        let start = self.bytes.as_mut_ptr().wrapping_sub(padding);
        // SAFETY: these pages hold only the code segment, and the image is given up.
        unsafe { linux::protect(start, padding + self.data_start, linux::READ_EXECUTE) };
    }
}
