//! `bench gpu`.

use std::process::Command;

use crate::support::*;

fn bench(more: &str) -> Command {
    let small = "bench gpu --heads 1 --ffn 64 --rank 32 --blocks 2 --repeats 1";
    heterovdiff(&format!("{small} {more}"))
}

#[test]
fn the_report_relates_every_time_to_its_work_and_to_the_ceiling() {
    let report = bench("--tokens 40,70 --json").prints_json();
    let (ceiling, size) = (report["ceiling_tops"].number(), &report["sizes"][1]);
    assert!(size["tokens"] == 70 && size["trajectory"]["blocks"] == 12);

    let row = |name| size["rows"].named(name);
    let work = [
        ("GEMM 128 to 128, gate and residual", 2 * 70 * 128 * 128),
        ("GEMM 128 to 64, GELU", 2 * 70 * 128 * 64),
        ("GEMM 64 to 128, gate and residual", 2 * 70 * 128 * 64),
        ("self-attention", 4 * 70 * 70 * 128),
        ("causal attention", 2 * 70 * 71 * 128),
        ("every remedy: GEMM 128 to 64, GELU", 2 * 70 * 128 * 64),
        ("every remedy: self-attention", 4 * 70 * 70 * 128),
    ];
    for (name, operations) in work {
        let [seconds, tops, share] =
            ["seconds", "tops", "share_of_ceiling"].map(|key| row(name)[key].number());
        assert!(
            (tops * 1e12 * seconds / f64::from(operations) - 1.0).abs() < 1e-9,
            "{name}"
        );
        assert!((share * ceiling / tops - 1.0).abs() < 1e-9, "{name}");
        assert!(
            row(name)["modelled_dram_bytes"].number()
                < row("block")["modelled_dram_bytes"].number()
        );
    }

    // The cubes have 64 tokens and 6, and each sees one.
    let fastwan = &size["fastwan"];
    assert!(fastwan["trajectory"]["blocks"] == 6 && fastwan["lists"]["chosen_cubes"] == 1.0);
    assert!(
        [6.0, 64.0]
            .iter()
            .any(|first| [6.0, 64.0].iter().any(|second| {
                (fastwan["lists"]["share_of_keys"].number()
                    - (64.0 * first + 6.0 * second) / 4900.0)
                    .abs()
                    < 1e-9
            }))
    );
    let [sparse, selection, fine] = [
        "sparse self-attention with its selection",
        "selection",
        "fine attention",
    ]
    .map(|name| fastwan["rows"].named(name)["seconds"].number());
    assert!(((selection + fine) / sparse - 1.0).abs() < 1e-9);
    let dense = row("self-attention")["seconds"].number();
    assert!((fastwan["speed_up"].number() * sparse / dense - 1.0).abs() < 1e-9);
}

#[test]
fn the_table_names_the_device_and_calls_its_model_a_model() {
    let table = bench("--tokens 40 --steps 0").succeeds();
    let parts = [
        "device:",
        "ceiling:",
        "DRAM is modelled",
        "block with adapters",
        "every remedy: block",
        "FastWan, at a sparsity of 0.8",
        "times as fast as dense",
    ];
    assert_mentions(&table, &parts);
    assert!(!table.contains("trajectory"));
}

#[test]
fn bad_requests_are_refused() {
    bench("--tokens 0").refuses(&["--tokens"]);
    bench("--sparsity 1").refuses(&["--sparsity", "under 1"]);
    bench("--device none").refuses(&["no GPU"]);
    bench("--device Voodoo").refuses(&["Voodoo", "there is"]);
    heterovdiff("bench gpu --ffn 33").refuses(&["multiple of 32"]);
    let no_drivers = Folder::new();
    bench("")
        .env("OCL_ICD_VENDORS", &no_drivers)
        .refuses(&["no GPU", "install a driver"]);
}
