use bytemuck::Zeroable;

use super::*;
use crate::BlockShape;

fn blocks() -> Blocks {
    Blocks {
        shape: BlockShape::new(2, 64, 96),
        first: 3,
        expert: 1,
        tokens: 70,
        ..Blocks::zeroed()
    }
}

fn run() -> Run {
    let span = |region, bytes| Span {
        region,
        offset: 0,
        bytes,
    };
    Run {
        work: span(3, 1 << 20),
        program_bytes: 408,
        mailbox: span(4, size_of::<Mailbox>() as u32),
        slots: 2,
        window_bytes: 1 << 30,
        piece_bytes: 1 << 27,
    }
}

fn measure() -> Measure {
    Measure {
        rounds: 32,
        size: Measure::MAX_COUNT,
        threads: 6,
        ..Measure::zeroed()
    }
}

fn for_each_kind(check: impl Fn(Request<'_>, &[u8])) {
    let buffers = [BlockBuffers::zeroed(); Blocks::MAX_COUNT];
    for request in [
        Request::Start(Start { most_threads: 6 }),
        Request::Map(Map {
            region: 5,
            bytes: 9,
        }),
        Request::Unmap(5),
        Request::Blocks(blocks(), &buffers),
        Request::Decode(Decode::zeroed(), &[7; 32 * 128]),
        Request::Kernel(KernelCall::zeroed()),
        Request::Probe(Probe::zeroed()),
        Request::Run(run(), &[7, 9]),
        Request::Evict(5),
        Request::Release,
        Request::Precision(crate::program::Precision::Int8),
        Request::Measure(measure()),
    ] {
        check(request, RequestBuffer::default().write(&request).unwrap());
    }
}

fn refusal(request: Request<'_>) -> MessageError {
    Request::parse(RequestBuffer::default().write(&request).unwrap()).unwrap_err()
}

#[test]
fn every_kind_survives_the_trip() {
    for_each_kind(|request, bytes| assert_eq!(Request::parse(bytes), Ok(request)));
}

#[test]
fn every_truncation_is_refused() {
    for_each_kind(|_, bytes| {
        assert!((0..bytes.len()).all(|len| Request::parse(&bytes[..len]).is_err()));
    });
}

#[test]
fn a_flipped_bit_is_refused_or_changes_the_request() {
    for_each_kind(|request, bytes| {
        let mut flipped = [0; Request::MAX_BYTES];
        for bit in 0..bytes.len().min(256) * 8 {
            flipped[..bytes.len()].copy_from_slice(bytes);
            flipped[bit / 8] ^= 1 << (bit % 8);
            let mut buffer = RequestBuffer::default();
            let parsed = Request::parse(buffer.copy(&flipped[..bytes.len()]).unwrap());
            assert_ne!(parsed, Ok(request));
            assert_eq!(matches!(parsed, Err(MessageError::Protocol(_))), bit < 32);
        }
    });
}

#[test]
fn fields_out_of_range_are_refused() {
    let one = [BlockBuffers::zeroed()];
    let edits: [fn(&mut Blocks); 5] = [
        |blocks| blocks.expert = 2,
        |blocks| blocks.tokens = 0,
        |blocks| blocks.tokens = u32::MAX,
        |blocks| blocks.first = u32::MAX,
        |blocks| blocks.shape.heads = u32::MAX,
    ];
    for edit in edits {
        let mut blocks = blocks();
        edit(&mut blocks);
        refusal(Request::Blocks(blocks, &one));
    }
    refusal(Request::Blocks(blocks(), &[]));
    refusal(Request::Map(Map::zeroed()));
    let mut call = KernelCall::zeroed();
    call.sizes[3] = KernelCall::MAX_SIZE + 1;
    assert_eq!(
        refusal(Request::Kernel(call)),
        MessageError::Malformed("a size is too large")
    );
}

#[test]
fn a_run_whose_own_memory_is_unsound_is_refused() {
    let edits: [fn(&mut Run); 8] = [
        |run| run.work.region = run.mailbox.region,
        |run| run.work.offset = 4,
        |run| run.work.bytes = u32::MAX,
        |run| run.mailbox.bytes -= 1,
        |run| run.mailbox.region = -1,
        |run| run.slots = 1025,
        |run| run.piece_bytes = 0,
        |run| run.piece_bytes += 4096,
    ];
    for edit in edits {
        let mut run = run();
        edit(&mut run);
        refusal(Request::Run(run, &[]));
    }
    refusal(Request::Run(run(), &[1; 17]));
}

#[test]
fn an_unknown_or_endless_probe_is_refused() {
    let edits: [fn(&mut Measure); 5] = [
        |measure| measure.probe = RateProbe::ALL.len() as u32,
        |measure| measure.threads = 0,
        |measure| measure.threads = u32::MAX,
        |measure| measure.rounds += 1,
        |measure| measure.size = 1 << 31,
    ];
    for edit in edits {
        let mut measure = measure();
        edit(&mut measure);
        refusal(Request::Measure(measure));
    }
}

#[test]
fn an_overlong_request_is_not_written() {
    let request = Request::Decode(Decode::zeroed(), &[0; Request::MAX_BYTES]);
    assert!(RequestBuffer::default().write(&request).is_err());
}

#[test]
fn text_is_cut_between_characters() {
    assert_eq!(Text::<8>::new("abc").as_str(), "abc");
    assert_eq!(Text::<4>::new("abcé").as_str(), "abc");
}
