//! `plan` and `bench stream`.

use std::fs;

use serde_json::Value;

use crate::support::{Golden, Run, heterovdiff, json};

fn run(line: &str) -> Value {
    heterovdiff(line.split(' ')).arg("--json").prints_json()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn plan_gives_the_papers_cuts() {
    for (rates, cut, period) in [
        ("--gpu 13.255 --npu 3.163 --decode 267", 51, 676.0),
        ("--gpu 13.255 --npu 3.163 --decode 0", 34, 462.0),
        ("--gpu 12.633 --npu 3.352 --decode 308", 57, 720.0),
        (
            "--gpu 13.255 --npu 3.163 --decode 267 --deadline 900",
            6,
            817.0,
        ),
        (
            "--gpu 13.255 --npu 3.163 --decode 267 --npu-detail 4",
            55,
            738.0,
        ),
    ] {
        let plan = run(&format!("plan --blocks 180 {rates}"));
        assert_eq!(
            (&plan["cut"], &plan["decode_on"]),
            (&cut.into(), &"npu".into()),
            "{rates}"
        );
        assert_eq!(number(&plan["period"]).round(), period, "{rates}");
    }
    let plan = run("plan --gpu 13.255 --npu 3.163 --decode 267 --decode-gpu 100");
    assert_eq!(plan["decode_on"], "gpu");
    heterovdiff("plan --gpu -1 --npu 1".split(' ')).refuses(&["positive"]);
    heterovdiff("plan --gpu 1".split(' ')).refuses(&["--npu"]);
}

#[test]
fn without_rates_the_plan_is_labelled_as_modelled() {
    let said = heterovdiff(["plan"]).succeeds();
    assert!(said.starts_with("Modelled, not measured") && said.contains("Assumptions:\n- "));
    let costs: Value =
        serde_json::from_str(include_str!("../../src/commands/plan/npu-cost.json")).unwrap();
    let mut clips = costs["clips"].as_array().unwrap().iter();
    let (plan, clip) = (
        run("plan"),
        clips.find(|clip| clip["frames"] == 49).unwrap(),
    );
    assert_eq!(
        (&plan["source"], &plan["rates"]["npu"]["block"]),
        (&"modelled".into(), &clip["block"])
    );
}

#[test]
fn the_papers_rates_give_the_papers_periods_and_gains() {
    let clip = &run("bench stream --simulate --frames 49")["clips"][0];
    let rows = clip["configurations"].as_array().unwrap();
    let figure =
        |name: &str, key| number(&rows.iter().find(|row| row["name"] == name).unwrap()[key]);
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
    let rows = all["ablation"].as_array().unwrap();
    assert!(
        rows.iter()
            .map(|row| number(&row["cut"]))
            .eq([30.0, 60.0, 34.0, 57.0, 51.0])
    );
    assert!(
        rows[..4]
            .iter()
            .all(|row| number(&row["period"]) > number(&rows[4]["period"]))
    );
    assert_eq!(all["clips"].as_array().unwrap().len(), 4);
}

#[test]
fn the_picture_in_the_docs_is_current() {
    let folder = tempfile::tempdir().unwrap();
    let mut command =
        heterovdiff("bench stream --simulate --videos 4 --trace stream.svg".split(' '));
    command.current_dir(&folder).succeeds();
    let made = fs::read_to_string(folder.path().join("stream.svg")).unwrap();
    assert!(
        made == include_str!("../../docs/stream.svg"),
        "in docs/, run {command:?}"
    );
}

#[test]
fn a_measured_evaluation_can_be_simulated_again() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = heterovdiff(
        "bench stream --frames 1 --width 32 --height 32 --videos 2 --sigmas 1,0.9 --json"
            .split(' '),
    );
    let rates = folder.path().join("rates.json");
    fs::write(
        &rates,
        command
            .arg("--model")
            .arg(Golden::small().checkpoint())
            .succeeds(),
    )
    .unwrap();
    let simulate = || {
        let mut command = heterovdiff(["bench", "stream", "--json", "--simulate"]);
        command.arg(&rates);
        command
    };
    let (measured, simulated) = (json(&rates), simulate().prints_json());
    let rows = measured["clips"][0]["configurations"].as_array().unwrap();
    assert_eq!(rows.len(), 5);
    assert!(
        rows.iter()
            .all(|row| number(&row["period"]) > 0.0 && row["weight_copies"] == 1)
    );
    assert_eq!(simulated["clips"][0]["cut"], measured["clips"][0]["cut"]);

    fs::write(&rates, r#"{"blocks": 180}"#).unwrap();
    simulate().refuses(&["rates.json", "missing field"]);
}
