//! Requests that the executor never sends.

use bytemuck::Zeroable;
use heterovdiff_device::npu::link::{Sharing, Transport, part_of};
use heterovdiff_layout::message::{
    BlockBuffers, Blocks, Map, Reply, Request, RequestBuffer, Span, Start, Status,
};
use heterovdiff_reference::Rng;
use hexagon_ops::block;

use super::*;

/// A started dispatcher, and a request for every block at once.
struct Rig {
    transport: Model<Machine>,
    regions: Vec<Region>,
    pass: SyntheticPass,
    hidden: Region,
    blocks: Blocks,
    buffers: Vec<BlockBuffers>,
}

fn send(transport: &mut dyn Transport, request: &Request<'_>) -> Reply {
    let mut reply = Reply::zeroed();
    transport
        .invoke(
            RequestBuffer::new().write(request).unwrap(),
            &mut reply,
            &mut || false,
        )
        .unwrap();
    reply
}

#[track_caller]
fn assert_refused(reply: &Reply, words: &str) {
    assert_eq!(reply.status(), Some(Status::Refused), "{}", reply.text);
    assert!(reply.text.as_str().contains(words), "{}", reply.text);
}

impl Rig {
    fn new() -> Self {
        let (weights, pass) = (weights(), pass(9, 2, 1));
        let mut transport = Model::new(Machine::new(2, MODEL_VTCM_BYTES));
        send(&mut transport, &Request::Start(Start { most_threads: 0 }));
        let mut regions = Vec::new();
        let mut map = |region: &Region| {
            let (id, bytes) = (
                transport.share(region, Sharing::Pinned).unwrap(),
                region.bytes() as u32,
            );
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
        send(
            &mut self.transport,
            &Request::Blocks(self.blocks, &self.buffers),
        )
    }
}

#[test]
fn a_range_in_one_request_equals_its_blocks_one_by_one() {
    let mut rig = Rig::new();
    assert_eq!(rig.send().status(), Some(Status::Done));
    assert!(
        rig.hidden.read().unwrap().floats()
            == run(&mut executor(&model()), &rig.pass, Expert::Detail).unwrap()
    );
}

#[test]
fn a_bad_span_is_named_before_any_block_runs() {
    type Edit = fn(&mut Rig);
    let edits: [(Edit, &str); 6] = [
        (
            |rig| rig.buffers[2].weights.region = rig.regions.len() as i32,
            "weight buffer is in no mapped",
        ),
        (
            |rig| rig.blocks.hidden.offset = 4,
            "hidden state buffer ends past",
        ),
        (
            |rig| rig.blocks.rope.offset = u32::MAX - 3,
            "rotary buffer ends past",
        ),
        (
            |rig| rig.blocks.context = part_of(rig.blocks.context, 2..6),
            "context buffer is misaligned",
        ),
        (
            |rig| rig.blocks.scratch = rig.buffers[1].weights,
            "scratch buffer overlaps",
        ),
        (|rig| rig.blocks.scratch.bytes = 4096, "of scratch where"),
    ];
    for (edit, words) in edits {
        let mut rig = Rig::new();
        edit(&mut rig);
        assert_refused(&rig.send(), words);
        assert!(rig.hidden.read().unwrap().floats() == rig.pass.hidden);
    }
}

#[test]
fn requests_out_of_turn_are_refused() {
    let mut transport = Model::new(Machine::new(4, MODEL_VTCM_BYTES));
    let (start, map) = (
        Request::Start(Start { most_threads: 3 }),
        Request::Map(Map {
            region: 0,
            bytes: 4,
        }),
    );
    assert_refused(&send(&mut transport, &map), "has not started");
    assert_eq!(send(&mut transport, &start).device.threads, 3);
    assert_refused(&send(&mut transport, &start), "started already");
    assert_refused(&send(&mut transport, &Request::Unmap(0)), "not mapped");
    assert_eq!(send(&mut transport, &map).status(), Some(Status::Resource));
}

#[test]
fn no_change_to_a_request_makes_the_library_panic() {
    let (mut rig, mut rng, mut refused) = (Rig::new(), Rng::new(5), 0);
    let request = Request::Blocks(rig.blocks, &rig.buffers[..1]);
    let words: Vec<u32> =
        bytemuck::cast_slice(RequestBuffer::new().write(&request).unwrap()).to_vec();
    for round in 0..words.len() * 8 {
        let (mut changed, mut reply) = (words.clone(), Reply::zeroed());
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
        rig.transport
            .invoke(bytemuck::cast_slice(&changed), &mut reply, &mut || false)
            .unwrap();
        assert_ne!(reply.status(), Some(Status::Panic), "{}", reply.text);
        refused += usize::from(reply.status() != Some(Status::Done));
    }
    assert!(refused > words.len() * 4);
}
