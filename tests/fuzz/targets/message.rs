//! What the DSP does with a request before it touches a mapped region.

#![no_main]

mod seeds;

use bytemuck::Zeroable;
use heterovdiff_layout::decoder::{Format, Record, Step};
use heterovdiff_layout::message::{
    BlockBuffers, Blocks, Decode, KernelCall, Request, RequestBuffer,
};
use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector};

const LENGTH_WORD: std::ops::Range<usize> = 8..12;

fn valid_requests() -> [Vec<u8>; 3] {
    let blocks = Blocks {
        shape: BlockShape::new(12, 128, 8960).with_detail_rank(128),
        tokens: 20_280,
        ..Blocks::zeroed()
    };
    let requests = [
        Request::Blocks(blocks, &[BlockBuffers::zeroed(); 2]),
        Request::Decode(Decode::zeroed(), &[0; size_of::<Record>()]),
        Request::Kernel(KernelCall::zeroed()),
    ];
    requests.map(|request| RequestBuffer::default().write(&request).unwrap().to_vec())
}

fn check(bytes: &[u8]) {
    let mut buffer = RequestBuffer::default();
    let request = match buffer.copy(bytes).and_then(Request::parse) {
        Ok(request) => request,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    assert_eq!(RequestBuffer::default().write(&request), Ok(bytes));
    match request {
        Request::Blocks(blocks, _) => {
            let layout = BlockLayout::new(blocks.shape).unwrap();
            assert!(layout.vector(BlockVector::StaticScales).end <= layout.bytes());
            assert!(i32::try_from(layout.bytes()).is_ok());
        }
        Request::Decode(_, records) => records
            .chunks_exact(size_of::<Record>())
            .for_each(check_step),
        _ => {}
    }
}

fn check_step(record: &[u8]) {
    let step = Step::from_record(&bytemuck::pod_read_unaligned(record));
    if let Ok(step) = step
        && step.check(Format::HalfTiles, 1 << 28).is_ok()
    {
        assert_eq!(Step::from_record(&step.to_record()), Ok(step));
    }
}

libfuzzer_sys::fuzz_target!(init: seeds::plant(valid_requests()), |bytes: &[u8]| {
    check(bytes);
    // Most changes of length would otherwise end at the first check.
    let mut restated = bytes.to_vec();
    if let Some(word) = restated.get_mut(LENGTH_WORD) {
        word.copy_from_slice(&(bytes.len() as u32).to_le_bytes());
        check(&restated);
    }
});
