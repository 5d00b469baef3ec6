//! The request for a range of blocks, which the executor does not send, and requests out of order.

use bytemuck::Zeroable;
use heterovdiff_device::npu::link::{Sharing, Transport, part_of};
use heterovdiff_layout::message::{
    BlockBuffers, Blocks, Map, Reply, Request, RequestBuffer, Span, Start, Status,
};
use heterovdiff_reference::Rng;
use hexagon_ops::block;

use super::*;
use crate::support::assert_has;

/// A started dispatcher, and a request for every block at once.
struct Fixture {
    transport: Model<Machine>,
    regions: Vec<Region>,
    pass: SyntheticPass,
    hidden: Region,
    blocks: Blocks,
    buffers: Vec<BlockBuffers>,
}

fn send(transport: &mut dyn Transport, request: &Request<'_>) -> Reply {
    send_bytes(transport, RequestBuffer::new().write(request).unwrap())
}

fn send_bytes(transport: &mut dyn Transport, bytes: &[u8]) -> Reply {
    let mut reply = Reply::zeroed();
    transport.invoke(bytes, &mut reply, &mut || false).unwrap();
    reply
}

/// The words of a reply that must be a refusal.
#[track_caller]
fn refusal(reply: &Reply) -> String {
    assert_eq!(reply.status(), Some(Status::Refused), "{}", reply.text);
    reply.text.as_str().into()
}

impl Fixture {
    fn new() -> Self {
        let (weights, pass) = (weights(), pass(9, 2, 1));
        let mut transport = Model::new(Machine::new(2, MODEL_VTCM_BYTES));
        send(&mut transport, &Request::Start(Start { most_threads: 0 }));
        let mut regions = Vec::new();
        let mut map = |region: &Region| {
            let id = transport.share(region, Sharing::Pinned).unwrap();
            let bytes = region.bytes() as u32;
            send(&mut transport, &Request::Map(Map { region: id, bytes }));
            regions.push(region.clone());
            Span {
                region: id,
                offset: 0,
                bytes,
            }
        };
        let (shape, hidden) = (*weights.layout().shape(), region_of(&pass.hidden));
        let room = |bytes| Region::new(&Memfd, "test", bytes).unwrap();
        let blocks = Blocks {
            shape,
            first: 0,
            expert: Expert::Detail as u32,
            tokens: 9,
            last_row_count: pass.last_row_count,
            modulation: map(&region_of(&pass.modulation)),
            rope: map(&region_of(&pass.rope)),
            context: map(&region_of(&pass.context)),
            hidden: map(&hidden),
            scratch: map(&room(block::scratch_bytes(&shape, 9, 2))),
        };
        let keys_values = map(&room(block::context_bytes(&shape, 2)));
        let buffers = |region| BlockBuffers {
            weights: map(region),
            keys_values,
            reuse_keys_values: 0,
        };
        let buffers = weights.blocks().iter().map(buffers).collect();
        Self {
            transport,
            regions,
            pass,
            hidden,
            blocks,
            buffers,
        }
    }

    fn send(&mut self) -> Reply {
        let request = Request::Blocks(self.blocks, &self.buffers);
        send(&mut self.transport, &request)
    }
}

#[test]
fn a_range_in_one_request_equals_its_blocks_one_by_one() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.send().status(), Some(Status::Done));
    assert!(fixture.hidden.read().unwrap().floats() == expected(&fixture.pass, Expert::Detail));
}

#[test]
fn a_bad_span_is_named_before_any_block_runs() {
    let edited = |edit: fn(&mut Fixture)| {
        let mut fixture = Fixture::new();
        edit(&mut fixture);
        let words = refusal(&fixture.send());
        assert!(fixture.hidden.read().unwrap().floats() == fixture.pass.hidden);
        words
    };
    let words = edited(|it| it.buffers[2].weights.region = it.regions.len() as i32);
    assert_has(&words, &["weight buffer is in no mapped"]);
    let words = edited(|it| it.blocks.hidden.offset = 4);
    assert_has(&words, &["hidden state buffer ends past"]);
    let words = edited(|it| it.blocks.rope.offset = u32::MAX - 3);
    assert_has(&words, &["rotary buffer ends past"]);
    let words = edited(|it| it.blocks.context = part_of(it.blocks.context, 2..6));
    assert_has(&words, &["context buffer is misaligned"]);
    let words = edited(|it| it.blocks.scratch = it.buffers[1].weights);
    assert_has(&words, &["scratch buffer overlaps"]);
    let words = edited(|it| it.blocks.scratch.bytes = 4096);
    assert_has(&words, &["of scratch where"]);
}

#[test]
fn requests_out_of_order_are_refused() {
    let mut transport = Model::new(Machine::new(4, MODEL_VTCM_BYTES));
    let mut send = |request| send(&mut transport, &request);
    let start = || Request::Start(Start { most_threads: 3 });
    let (region, bytes) = (0, 4);
    let map = || Request::Map(Map { region, bytes });
    assert_has(&refusal(&send(map())), &["has not started"]);
    assert_eq!(send(start()).device.threads, 3);
    assert_has(&refusal(&send(start())), &["started already"]);
    assert_has(&refusal(&send(Request::Unmap(0))), &["not mapped"]);
    assert_eq!(send(map()).status(), Some(Status::Resource));
}

#[test]
fn no_change_to_a_request_makes_the_library_panic() {
    let (mut fixture, mut rng, mut refused) = (Fixture::new(), Rng::new(5), 0);
    let request = Request::Blocks(fixture.blocks, &fixture.buffers[..1]);
    let words: Vec<u32> =
        bytemuck::cast_slice(RequestBuffer::new().write(&request).unwrap()).to_vec();
    for round in 0..words.len() * 8 {
        let mut changed = words.clone();
        let word = &mut changed[round / 8];
        *word = [
            0,
            1,
            u32::MAX,
            *word / 2,
            word.wrapping_add(32),
            word.wrapping_sub(4),
            1 << rng.below(32),
            rng.bits() as u32,
        ][round % 8];
        let reply = send_bytes(&mut fixture.transport, bytemuck::cast_slice(&changed));
        assert_ne!(reply.status(), Some(Status::Panic), "{}", reply.text);
        refused += usize::from(reply.status() != Some(Status::Done));
    }
    assert!(refused > words.len() * 4);
}
