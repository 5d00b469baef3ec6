//! PyTorch files, and the states that trainers save.

use std::fs::File;
use std::os::unix::fs::FileExt;

use heterovdiff::wan::Model;
use heterovdiff::wan::decoder::Decoder;
use serde_json::json;

use super::writers::{archive, pytorch, pytorch_entries};
use super::{assert_not_parsed, assert_reads_as_upstream, golden};
use crate::checkpoints::assert_not_converted;
use crate::checkpoints::files::{Tensor, Tensors, load, renamed, single_expert};
use crate::checkpoints::names::original;
use crate::support::*;

#[test]
fn every_type_and_view_reads_as_torch_loads_it() {
    assert_reads_as_upstream("views.pt", "views");
    assert_reads_as_upstream("views-protocol-4.pt", "views");
}

fn of_pickle(pickle: &[u8]) -> Vec<u8> {
    archive(0, &[("data.pkl".into(), pickle.into())])
}

#[test]
fn a_pickle_that_names_anything_else_is_refused_by_that_name() {
    let cases: [(&[u8], &str); 5] = [
        (
            b"\x80\x02cargparse\nNamespace\n)\x81.",
            "argparse.Namespace",
        ),
        (
            b"\x80\x04\x8c\x04math\x8c\x04sqrt\x93K\x04\x85R.",
            "math.sqrt",
        ),
        (b"(ifractions\nFraction\n.", "fractions.Fraction"),
        (b"\x80\x02ctorch\nrandn\n.", "torch.randn"),
        // Even where nothing refers to it.
        (b"\x80\x02cdatetime\ndate\n}.", "datetime.date"),
    ];
    for (pickle, name) in cases {
        assert_not_parsed(of_pickle(pickle), &[name, "only tensors"]);
    }
}

#[test]
fn a_damaged_file_is_refused() {
    let whole = read(&golden("views.pt"));
    assert_not_parsed(whole[..whole.len() / 2].to_vec(), &["truncated"]);
    let tensors = Tensors::from([("bias".into(), Tensor::filled(&[4], 1.0))]);
    let mut entries = pytorch_entries(&tensors);
    entries[0].1.pop();
    assert_not_parsed(archive(0, &entries), &["bias", "does not fit its storage"]);
    assert_not_parsed(archive(0, &entries[..1]), &["ZIP", "unpack"]);
    entries.push(("byteorder".into(), b"big".into()));
    assert_not_parsed(archive(0, &entries), &["big-endian"]);
    // A list that holds itself, and 30 levels of pairs that each hold the last pair twice.
    assert_not_parsed(of_pickle(b"]q\0h\0a."), &["nest"]);
    let doubling = [&b"N"[..], &b"q\0h\0\x86".repeat(30), b"."].concat();
    assert_not_parsed(of_pickle(&doubling), &["nest"]);
}

#[test]
fn each_authors_state_gives_the_same_model() {
    let (folder, plain) = (Folder::new(), single_expert());
    let open = |file| {
        let model = Model::open(file).unwrap();
        (model.digest().unwrap(), model.warnings().join("\n"))
    };
    let (expected, _) = open(folder.save("plain.safetensors", &plain));
    let under = |prefix| original(&plain, prefix);
    let mut other = plain.clone();
    other.get_mut("proj_out.bias").unwrap().values.fill(1.0);
    let beside = |mut state: Tensors, prefix| {
        state.extend(original(&other, prefix));
        state
    };

    let mut rcm = beside(under("net."), "net_ema.");
    rcm.get_mut("net.patch_embedding.weight").unwrap().shape = vec![128, 64];
    rcm.insert("net.accum_iteration".into(), Tensor::filled(&[], 9.0));
    let sharded = renamed(
        &under("generator_ema/model._fsdp_wrapped_module."),
        |name| Some(name.replace(".ffn", "._checkpoint_wrapped_module.ffn")),
    );
    let causvid = beside(under("generator/model."), "critic/model.");
    let states: [(&str, Tensors, &[&str]); 6] = [
        ("rcm.pt", rcm, &["passing over net_ema"]),
        (
            "dmd.pt",
            beside(sharded, "generator/model."),
            &["over generator", "causal"],
        ),
        (
            "bidirectional_checkpoint2/model.pt",
            causvid,
            &["over critic"],
        ),
        ("self_forcing_dmd.bin", under("model."), &["causal"]),
        ("last.ckpt", under("state_dict/module._orig_mod."), &[]),
        ("flat.pth", under(""), &[]),
    ];
    for (name, state, words) in states {
        let resaved = renamed(&state, |name| Some(name.replace('/', ".")));
        for file in [
            folder.write(name, pytorch(&state)),
            folder.save(&format!("{name}.safetensors"), &resaved),
        ] {
            let (digest, warnings) = open(file);
            assert_eq!(digest, expected, "{name}");
            assert_eq!(warnings.lines().count(), words.len(), "{name}: {warnings}");
            assert_mentions(&warnings, words);
        }
    }
    let two = folder.write("two.pt", pytorch(&beside(under("student/"), "teacher/")));
    assert_not_converted(&[&two], &["2 networks", "student", "teacher"]);
}

#[test]
fn shards_are_joined_and_may_pass_4_gib() {
    let (folder, plain) = (Folder::new(), single_expert());
    let expected = Model::open(folder.save("plain.safetensors", &plain)).unwrap();
    let (blocks, rest) = (plain.into_iter()).partition(|(name, _)| name.starts_with("blocks"));
    folder.write("model/blocks.bin", pytorch(&blocks));
    // Its entries follow a hole, so only ZIP64 can say where they are.
    let (far, offset) = (folder.write("model/rest.bin", b"PK\x03\x04"), 5 << 30);
    let far = File::options().write(true).open(far).unwrap();
    (far.write_all_at(&archive(offset, &pytorch_entries(&rest)), offset)).unwrap();
    let index = json!({"weight_map": {"a": "blocks.bin", "b": "rest.bin"}});
    folder.write(
        "model/diffusion_pytorch_model.bin.index.json",
        index.to_string(),
    );
    let model = Model::open(folder.join("model")).unwrap();
    assert_eq!(model.digest().unwrap(), expected.digest().unwrap());
}

#[test]
fn taehv_may_be_a_pytorch_file() {
    let folder = Folder::new();
    let file = folder.write("taew2_1.pth", pytorch(&load(&taehv())));
    let [found, expected] = [file, taehv()].map(|file| Decoder::open(file).unwrap().digest());
    assert_eq!(found.unwrap(), expected.unwrap());
}
