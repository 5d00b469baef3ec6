//! Marks memory whose contents have not arrived. HVX loads are plain reads, which the instruction
//! model cannot see, so instructions look for the mark in their operands.

/// NaN as FP16 and as FP32.
const MARK: u64 = 0x7FDE_7FAD_7FBE_7FEF;

/// # Safety
///
/// The bytes must be writable.
pub(super) unsafe fn fill(start: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for the bytes, and any bits are a valid word.
    let (head, words, tail) =
        unsafe { core::slice::from_raw_parts_mut(start, bytes).align_to_mut() };
    head.fill(0xFF);
    words.fill(MARK);
    tail.fill(0xFF);
}

/// An operand of an instruction.
pub(crate) trait Readable {
    /// Panics if it was loaded too early.
    #[inline(always)]
    fn check(&self) {}
}

impl Readable for crate::Vector {
    #[inline(always)]
    fn check(&self) {
        let early = super::lanes::at::<u64>(self, 0) == MARK;
        assert!(
            !early,
            "a DMA or HMX result was read before it was waited for"
        );
    }
}

impl Readable for crate::Pair {
    #[inline(always)]
    fn check(&self) {
        self.lo.check();
        self.hi.check();
    }
}

impl Readable for i32 {}
impl Readable for i64 {}
impl Readable for crate::Pred {}
impl Readable for crate::Qf16 {}
impl Readable for crate::Qf32 {}
impl Readable for crate::Qf32Pair {}
