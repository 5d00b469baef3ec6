//! `plan` and `bench stream`.

use std::fs;

use serde_json::Value;

use crate::support::*;

fn run(line: &str) -> Value {
    heterovdiff(line).arg("--json").prints_json()
}

#[test]
fn plan_gives_the_papers_cuts() {
    let paper = "--gpu 13.255 --npu 3.163";
    for (blocks, more, cut, period) in [
        (paper, "--decode 267", 51, 676.0),
        (paper, "--decode 0", 34, 462.0),
        ("--gpu 12.633 --npu 3.352", "--decode 308", 57, 720.0),
        (paper, "--decode 267 --deadline 900", 6, 817.0),
        (paper, "--decode 267 --npu-detail 4", 55, 738.0),
    ] {
        let plan = run(&format!("plan --blocks 180 {blocks} {more}"));
        assert!(plan["cut"] == cut && plan["decode_on"] == "npu", "{plan}");
        assert_eq!(plan["period"].number().round(), period, "{more}");
    }
    let plan = run("plan --gpu 13.255 --npu 3.163 --decode 267 --decode-gpu 100");
    assert_eq!(plan["decode_on"], "gpu");
    heterovdiff("plan --gpu -1 --npu 1").refuses(&["positive"]);
    heterovdiff("plan --gpu 1").refuses(&["--npu"]);
}

#[test]
fn a_power_budget_bounds_the_plan_and_the_simulated_stream_agrees() {
    let plan = run("plan --watts 5");
    let within = &plan["within_watts"];
    let (period, joules) = (within["period"].number(), within["joules"].number());
    assert!(within["cut"] == 0 && (joules / period - (5.0 - 0.65)).abs() < 1e-9);
    assert!(within["balanced"]["period"].number() > 1.4 * period);
    let cooled = &run("plan --watts 100")["within_watts"];
    assert!(cooled["period"] == plan["period"] && cooled["cut"] == plan["cut"]);
    assert_eq!(
        run("plan --watts 5 --deadline 100")["within_watts"]["meets_deadline"],
        false
    );
    assert!(
        heterovdiff("plan --watts 5")
            .succeeds()
            .contains("5 W, modelled")
    );

    let simulated = run("bench stream --simulate --watts 5");
    let phones = simulated["phones"].items();
    for phone in phones {
        let best = phone["best_fixed"]["period"].number();
        assert!(phone["auto_period"].number() <= 1.05 * best, "{phone}");
    }
    let warm = phones
        .iter()
        .find(|phone| phone["start"] == "warm")
        .unwrap();
    assert!((warm["npu_only"]["period"].number() / period - 1.0).abs() < 0.02);

    for watts in ["0", "-3", "NaN", "inf"] {
        heterovdiff(&format!("plan --watts {watts}")).refuses(&["1 to 1000"]);
    }
    heterovdiff("plan --watts 5 --gpu 1 --npu 1").refuses(&["--watts"]);
    heterovdiff("bench stream --watts 5").refuses(&["--simulate"]);
    heterovdiff("bench stream --simulate rates.json --watts 5").refuses(&["no file"]);
}

#[test]
fn each_engine_waits_for_the_cpu_in_proportion_to_its_blocks() {
    let plan = run("plan --blocks 100 --gpu 2.5 --npu 0.5 --cpu 50");
    let figures = ["cut", "gpu_seconds", "npu_seconds"].map(|key| plan[key].number());
    assert_eq!(figures, [25.0, 75.0, 75.0]);
    let [usual, without] = ["plan", "plan --cpu 0"].map(run);
    for key in ["period", "period_best", "period_worst"] {
        assert!(usual[key].number() > without[key].number(), "{key}");
    }
    heterovdiff("plan").prints(&["for the CPU, as measured", "not on a phone"]);
    heterovdiff("plan --cpu -1").refuses(&["--cpu"]);
    heterovdiff("plan --gpu -0.1 --npu 1 --cpu 900").refuses(&["positive"]);
}

#[test]
fn the_papers_rates_give_the_papers_periods_and_gains() {
    let clip = &run("bench stream --simulate --frames 49")["clips"][0];
    let figure = |name, key| clip["configurations"].named(name)[key].number();
    for (name, key, paper) in [
        ("NPU-only", "period", 916.7),
        ("NPU-only", "videos_per_hour_within_slo", 3.9),
        ("pipeline", "period", 677.0),
        ("pipeline", "gain", 1.35),
        ("pipeline", "videos_per_hour_within_slo", 5.3),
        ("GPU-only", "worst_latency", 2620.0),
        ("data-parallel", "gain", 1.32),
    ] {
        let found = figure(name, key);
        assert!((found / paper - 1.0).abs() < 0.03, "{name} {key}: {found}");
    }
    assert_eq!(figure("GPU-only", "videos_per_hour_within_slo"), 0.0);
}

#[test]
fn the_ablation_tries_the_papers_cuts() {
    let all = run("bench stream --simulate");
    let column = |key| Vec::from_iter(all["ablation"].items().iter().map(|row| row[key].number()));
    assert_eq!(column("cut"), [30.0, 60.0, 34.0, 57.0, 51.0]);
    let periods = column("period");
    assert!(periods[..4].iter().all(|&period| period > periods[4]));
    assert_eq!(all["clips"].items().len(), 4);
}

#[test]
fn the_picture_in_the_docs_is_current() {
    let folder = Folder::new();
    let mut command = heterovdiff("bench stream --simulate --videos 4 --trace stream.svg");
    command.current_dir(&folder).succeeds();
    let made = fs::read_to_string(folder.join("stream.svg")).unwrap();
    assert!(
        made == include_str!("../../docs/stream.svg"),
        "in docs/, run {command:?}"
    );
}

#[test]
fn a_measured_evaluation_can_be_simulated_again() {
    let folder = Folder::new();
    let line = "bench stream --frames 1 --width 32 --height 32 --videos 2 --sigmas 1,0.9 --json";
    let rates = folder.write("rates.json", Golden::small().command(line).succeeds());
    let simulate = || {
        let mut command = heterovdiff("bench stream --json --simulate");
        command.arg(&rates);
        command
    };
    let (measured, simulated) = (json(&rates), simulate().prints_json());
    let rows = measured["clips"][0]["configurations"].items();
    assert_eq!(rows.len(), 5);
    for row in rows {
        assert!(row["period"].number() > 0.0 && row["weight_copies"] == 1);
    }
    assert_eq!(simulated["clips"][0]["cut"], measured["clips"][0]["cut"]);

    fs::write(&rates, r#"{"blocks": 180}"#).unwrap();
    simulate().refuses(&["rates.json", "missing field"]);
}
