//! `plan` at the published rates, and at those of a report.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const PARTS: [&str; 3] = ["block", "detail_block", "decode"];

fn costs() -> Value {
    json(&in_repository("src/cli/npu-cost.json"))
}

/// What `bench npu --json` would say on a phone with the rates of `case`.
fn npu_report(case: &str) -> Value {
    json!({
        "version": 1,
        "device": "Made-up V79",
        "is_hardware": true,
        "tokens": 7800,
        "block": { "seconds": 0.9 },
        "rates": costs()["rates"][case],
    })
}

fn gpu_report(tokens: usize, tops: f64) -> Value {
    let row = |name, seconds| json!({ "name": name, "seconds": seconds, "tops": tops });
    let rows = [row("block", 2.0), row("block with adapters", 2.04)];
    json!({ "device": "Made-up Adreno", "sizes": [{ "tokens": tokens, "rows": rows }] })
}

fn plan_with(folder: &Folder, reports: &[&Value]) -> Command {
    let mut command = heterovdiff("plan");
    for (index, report) in reports.iter().enumerate() {
        let file = folder.write(&format!("{index}.json"), report.to_string());
        command.flag("--rates", file);
    }
    command
}

#[test]
fn without_rates_the_plan_is_labelled_as_modelled_and_starts_with_the_npu() {
    let said = heterovdiff("plan").succeeds();
    assert!(said.starts_with("Modelled, not measured") && said.contains("Assumptions:\n- "));
    assert_eq!(said.lines().nth(1), Some("The NPU alone:"));
    let plan = heterovdiff("plan --json").prints_json();
    assert_eq!(plan["source"], "modelled");
    assert!(plan["with_the_papers_gpu"]["period"].number() > plan["period"].number());
    let costs = costs();
    let mut clips = costs["clips"].items().iter();
    let clip = clips.find(|clip| clip["frames"] == 49).unwrap();
    assert_eq!(plan["rates"]["npu"]["block"], clip["block"]);
}

#[test]
fn each_precision_has_its_own_times() {
    let plan = |precision| {
        let mut command = heterovdiff("plan --json");
        command.flag("--npu-precision", precision).prints_json()
    };
    let [f16, int16, int8] = ["f16", "int16", "int8"].map(plan);
    assert_eq!(int16, heterovdiff("plan --json").prints_json());
    assert_eq!(
        f16["npu_alone"]["block"]["worst"],
        costs()["video_f16"]["worst"]["block"]
    );
    assert_eq!(
        int8["rates"]["npu"]["block"],
        costs()["video_int8"]["central"]["block"]
    );
    heterovdiff("plan --npu-precision int8").prints(&["the NPU's precision is int8"]);
    for flags in ["--gpu 1 --npu 1", "--rates a.json"] {
        heterovdiff("plan --npu-precision f16")
            .flags(flags)
            .refuses(&["cannot be used with"]);
    }
}

#[test]
fn fastwan_and_taehv_have_their_own_times() {
    let plan = |flags| {
        heterovdiff("plan --json --npu-precision int8")
            .flags(flags)
            .prints_json()
    };
    let [both, vae, dcm] = ["--fastwan --taehv", "--fastwan", "--taehv"].map(plan);
    let times = &costs()["video_int8"]["central"];
    assert!(both["workload"].text().contains("FastWan2.1 with TAEHV"));
    assert_eq!(
        [&both, &dcm].map(|plan| &plan["rates"]["blocks"]),
        [90, 180]
    );
    for (plan, block, decode) in [
        (&both, "fastwan_block", "taehv"),
        (&vae, "fastwan_block", "decode"),
        (&dcm, "block", "taehv"),
    ] {
        let npu = &plan["rates"]["npu"];
        assert_eq!(
            [&npu["block"], &npu["decode"]],
            [&times[block], &times[decode]]
        );
    }
    let video = 90.0 * times["fastwan_block"].number() + times["taehv"].number();
    assert!((both["npu_alone"]["video"]["central"].number() - video).abs() < 1e-9);
    assert!(both["rates"]["gpu"]["block"].number() < 0.6 * dcm["rates"]["gpu"]["block"].number());
    heterovdiff("plan --fastwan --gpu 1 --npu 1").refuses(&["cannot be used with"]);
}

#[test]
fn a_sparse_block_of_a_report_is_fastwans_alone() {
    let (folder, mut npu, mut gpu) = (
        Folder::new(),
        npu_report("central"),
        gpu_report(20_280, 2.12),
    );
    let rates = |reports: &[&Value], flags| {
        plan_with(&folder, reports).flags(flags).prints_json()["rates"].clone()
    };
    (npu["tokens"], npu["sparsity"]) = (json!(20_280), json!(0.8));
    assert_eq!(rates(&[&npu], "--json --fastwan")["npu"]["block"], 0.9);
    assert!(rates(&[&npu], "--json")["npu"]["block"].number() > 1.5);
    plan_with(&folder, &[&npu]).prints(&["the report's own sparse block took 0.900 s"]);
    // No time is modelled for this one, so it scales none.
    npu["sparsity"] = json!(0.5);
    assert!(rates(&[&npu], "--json --fastwan")["npu"]["block"].number() < 0.3);
    plan_with(&folder, &[&npu]).prints(&["the report scales no time"]);

    plan_with(&folder, &[&gpu])
        .arg("--fastwan")
        .refuses(&["no FastWan2.1 block"]);
    gpu["sizes"][0]["fastwan"] =
        json!({ "rows": [{ "name": "block", "seconds": 1.1, "tops": 2.12 }] });
    assert_eq!(rates(&[&gpu], "--json --fastwan")["gpu"]["block"], 1.1);
}

/// `cargo xtask cost` works these out for the page without the planner.
#[test]
fn the_evidence_page_has_the_planners_figures() {
    let page = String::from_utf8(read(&in_repository("docs/evidence.md"))).unwrap();
    let waits = heterovdiff("plan --json").prints_json()["cpu_seconds"].number();
    assert!(page.contains(&format!("`plan` takes {waits} s")));
    let plan = heterovdiff("plan --cpu 0 --watts 5 --json").prints_json();
    for (key, value, decimals) in [
        (
            "video_seconds_at_5_watts",
            &plan["within_watts"]["period"],
            0,
        ),
        ("video_seconds", &plan["npu_alone"]["video"]["central"], 0),
        ("gpu_block_seconds", &plan["rates"]["gpu"]["block"], 1),
        ("stream_cut", &plan["cut"], 0),
        ("stream_seconds", &plan["period"], 0),
        ("stream_seconds_best", &plan["period_best"], 0),
        ("stream_seconds_worst", &plan["period_worst"], 0),
    ] {
        let mark = format!("<!--{key}-->{:.decimals$}<!---->", value.number());
        assert!(page.contains(&mark), "the page lacks {mark}");
    }
    let flags = "plan --cpu 0 --watts 5 --json --fastwan --taehv --npu-precision int8";
    let period = heterovdiff(flags).prints_json()["within_watts"]["period"].number();
    assert!(page.contains(&format!(
        "<!--fastwan_video_seconds_at_5_watts-->{period:.0}<!---->"
    )));
}

#[test]
fn a_reports_rates_give_the_times_of_the_whole_dry_run() {
    let phases = json(&in_repository("src/cli/npu-phases.json"));
    for (case, expected, bound) in [
        ("central", &costs()["video"]["central"], 0.001),
        ("worst", &phases["seconds_at_worst_rates"], 0.02),
    ] {
        let folder = Folder::new();
        let mut command = plan_with(&folder, &[&npu_report(case)]);
        command.prints(&["Made-up V79"]);
        let plan = command.arg("--json").prints_json();
        assert_eq!(plan["source"], "modelled at measured rates");
        for part in PARTS {
            let ratio = plan["rates"]["npu"][part].number() / expected[part].number();
            assert!((ratio - 1.0).abs() <= bound, "{case} {part}: {ratio}");
        }
    }
}

#[test]
fn a_gpus_report_gives_its_blocks() {
    let folder = Folder::new();
    let (npu, gpu) = (npu_report("central"), gpu_report(20_280, 2.12));
    let plan = plan_with(&folder, &[&gpu, &npu])
        .arg("--json")
        .prints_json();
    assert_eq!(plan["rates"]["gpu"]["block"], 2.0);
    assert_eq!(plan["rates"]["gpu"]["detail_block"], 2.04);
    assert_eq!(plan["period_best"], plan["period_worst"]);
    plan_with(&folder, &[&gpu, &gpu]).refuses(&["1.json", "second report"]);
    plan_with(&folder, &[&gpu_report(7800, 2.12)]).refuses(&["20280 tokens"]);
    plan_with(&folder, &[&gpu_report(20_280, 1.0)]).refuses(&["not DCM-Wan2.1's"]);
}

#[test]
fn a_report_is_read_as_a_shell_saved_it() {
    let folder = Folder::new();
    let text = format!("\u{feff}{:#}\n", npu_report("best")).replace('\n', "\r\n");
    let wide = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [wide, text.into_bytes()] {
        let file = folder.write("npu.json", bytes);
        heterovdiff("plan")
            .flag("--rates", file)
            .prints(&["Made-up V79"]);
    }
}

#[test]
fn a_reports_own_block_scales_both_blocks() {
    let (folder, mut report) = (Folder::new(), npu_report("central"));
    let npu = |report: &Value| {
        let plan = plan_with(&folder, &[report]).arg("--json").prints_json();
        let video = plan["npu_alone"]["video"]["central"].number();
        (PARTS.map(|part| plan["rates"]["npu"][part].number()), video)
    };
    let ([block, detail_block, decode], _) = npu(&report);
    report["tokens"] = json!(20_280);
    let (scaled, video) = npu(&report);
    assert_eq!([scaled[0], scaled[2]], [0.9, decode]);
    assert!((scaled[1] / detail_block - 0.9 / block).abs() < 1e-9);
    assert!((video - 90.0 * (scaled[0] + scaled[1]) - decode).abs() < 1e-9);
    plan_with(&folder, &[&report]).prints(&["the report's own dense block took 0.900 s"]);
}

#[test]
fn a_gpu_that_is_no_adreno_is_flagged() {
    let (folder, mut report) = (Folder::new(), gpu_report(20_280, 2.12));
    plan_with(&folder, &[&report]).prints(&["Snapdragon"]);
    report["device"] = json!("NVIDIA H100");
    let mut command = plan_with(&folder, &[&report]);
    let said = command.warns(&["NVIDIA H100 is not an Adreno"]);
    assert!(said.starts_with("NOT A PHONE") && !said.contains("Snapdragon"));
    let plan = command.arg("--json").prints_json();
    assert_eq!(plan["source"], "modelled with a GPU that is not an Adreno");
    assert!(plan["workload"].text().contains("NVIDIA H100"));
}

#[test]
fn a_rate_that_was_not_measured_is_named() {
    let (folder, mut report) = (Folder::new(), npu_report("central"));
    let rates = report["rates"].as_object().unwrap().clone();
    let probe = |(name, rate)| json!({ "name": name, "central": rate, "doubt": "planted" });
    report["probes"] = rates.iter().map(probe).collect();
    report["rates"]["job_cycles"] = Value::Null;
    plan_with(&folder, &[&report]).prints(&["NOT MEASURED, so as published: `job_cycles`\n"]);
    for name in rates.keys() {
        report["rates"][name] = Value::Null;
    }
    plan_with(&folder, &[&report]).refuses(&["gave no rate", "planted"]);
}

#[test]
fn a_report_from_before_the_integer_probes_is_read() {
    let (folder, mut report) = (Folder::new(), npu_report("central"));
    let npu = |report: &Value| {
        let plan = plan_with(&folder, &[report]).arg("--json").prints_json();
        plan["rates"]["npu"].clone()
    };
    let whole = npu(&report);
    let rates = report["rates"].as_object_mut().unwrap();
    rates.retain(|name, _| !name.contains("narrow") && !name.contains("wide"));
    assert_eq!(npu(&report), whole);
    let names = "as published: `hmx_narrow_step_cycles`, `hmx_wide_step_cycles`\n";
    plan_with(&folder, &[&report]).prints(&[names]);
}

#[test]
fn a_bad_report_is_refused() {
    let folder = Folder::new();
    for (pointer, value, words) in [
        ("/version", json!(2), "its version is 2"),
        ("/version", Value::Null, "an older `bench npu`"),
        ("/is_hardware", Value::Null, "not a report"),
        ("/block/seconds", json!(-1), "`block.seconds` is -1"),
        ("/block/seconds", json!(0), "`block.seconds` is 0"),
        ("/block/seconds", json!(1e308), "`block.seconds` is 1e308"),
        ("/rates", Value::Null, "no `rates`"),
        ("/rates", json!({}), "core_hertz"),
        ("/rates/core_hertz", json!(2.1), "`core_hertz` is 2.1"),
        ("/rates/hmx_step_cycles", json!(0), "`hmx_step_cycles`"),
        ("/rates/job_cycles", json!(-1), "`job_cycles`"),
        ("/rates/job_cycles", Value::Null, "`job_cycles`"),
        ("/rates/hvx_load_loss", json!(1), "`hvx_load_loss`"),
        ("/rates/barrier_seconds", json!(2.5), "`barrier_seconds`"),
    ] {
        let mut report = npu_report("central");
        *report.pointer_mut(pointer).unwrap() = value;
        plan_with(&folder, &[&report]).refuses(&["0.json", words]);
    }
    let refuses = |file, words| heterovdiff("plan").flag("--rates", file).refuses(words);
    refuses(folder.write("table.txt", "measured ms"), &["not JSON"]);
    refuses(folder.join("absent.json"), &["absent.json"]);
    for flags in ["--gpu 1 --npu 1", "--blocks 10", "--decode-gpu 1"] {
        heterovdiff("plan --rates a.json")
            .flags(flags)
            .refuses(&["cannot be used with"]);
    }
}
