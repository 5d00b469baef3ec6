//! `--sparsity`: its range, its defaults, and the files that record it.

use heterovdiff::Job;

use super::*;
use crate::checkpoints::{command, converted};

const UNKNOWN: &str = "its quality at a sparsity of 0.5 is unknown";

#[test]
fn a_sparsity_outside_its_range_is_refused() {
    let (model, folder) = (Golden::small(), Folder::new());
    for (value, hint) in [
        ("1", "not 1\n"),
        ("-0.1", "not -0.1\n"),
        ("nan", "not NaN\n"),
        ("inf", "not inf\n"),
        ("1e300", "not 1e300\n"),
        ("80", "for 80%, give 0.8\n"),
        ("33.3", "give 0.333\n"),
    ] {
        let mut generate = speck("generate -o v.y4m", &model.checkpoint(), &folder);
        generate
            .flag("--sparsity", value)
            .refuses(&["below 1", hint]);
    }
    let model = model.model();
    let mut job = Job::new(Clip::new(1, 16, 16).unwrap(), own_schedule(&model));
    job.schedule.sparsity = 1.5;
    assert_mentions(&job.check(&model).unwrap_err().to_string(), &["below 1"]);
}

#[test]
fn only_a_sparsity_that_the_model_was_not_trained_for_gets_a_warning() {
    let (folder, plain) = (Folder::new(), Golden::small().checkpoint());
    let notices = |model: &Path, flags| {
        let mut generate = speck("generate --schedule fp32 -q -o v.y4m", model, &folder);
        let [_, notices] = generate.flags(flags).exits_with(&[0]);
        notices
    };
    assert_mentions(&notices(&plain, "--sparsity 0.5"), &[UNKNOWN, "compare"]);
    assert_eq!(notices(&plain, "--sparsity 0"), "");
    let fastwan = checkpoint();
    assert_eq!(notices(&fastwan, "--sparsity 0.8"), "");
    assert_mentions(
        &notices(&fastwan, "--sparsity 0.5"),
        &[UNKNOWN, "own sparsity is 0.8"],
    );
}

#[test]
fn convert_stores_it_in_a_version_that_older_readers_refuse() {
    let (fastwan, folder) = (checkpoint(), Folder::new());
    // It has no steps of its own.
    let plain = Folder::checkpoint(&single_expert());
    for (model, sparsity, expected) in [
        (&fastwan, "0", json!([4, true, 0.0])),
        (&plain, "0", json!([1, false, 0.0])),
        (&plain, "0.5", json!([4, false, 0.5])),
    ] {
        let file = folder.write("m.hvd", converted(&[model, &"--sparsity", &sparsity]));
        let report = command(&[&"inspect", &file, &"--json"]).prints_json();
        let facts = ["format_version", "gated", "sparsity"].map(|key| &report[key]);
        assert_eq!(json!(facts), expected);
    }
    let mut generate = speck(
        "generate --schedule fp32 --steps 1",
        "m.hvd".as_ref(),
        &folder,
    );
    generate.flag("--text-encoder", &plain).flags("-o v.y4m");
    generate.warns(&[UNKNOWN]);
    command(&[&"inspect", &fastwan])
        .prints(&["gates            FastWan's", "sparsity         0.8"]);
}

#[test]
fn recipes_and_reports_hold_it() {
    let (model, folder) = (checkpoint(), Folder::new());
    // All of its digits count.
    for (sparsity, version) in [(0.1 + 0.2, 4), (0.0, 3)] {
        for output in ["v.y4m", "v.safetensors"] {
            let resume = |sparsity: f64| {
                let mut generate =
                    speck("generate --schedule fp32 --resume --json", &model, &folder);
                let flags = format!("--sparsity {sparsity} -o {output}");
                let report = generate.flags(&flags).prints_json();
                assert_eq!(report["sparsity"], sparsity);
                report["videos"][0]["skipped"] == true
            };
            assert_eq!([0.8, sparsity, sparsity].map(resume), [false, false, true]);
        }
        let recipe =
            (heterovdiff("inspect --json v.safetensors").current_dir(&folder)).prints_json();
        assert_eq!(recipe["version"], version);
        assert_eq!(
            recipe["sampling"]["sparsity"].as_f64().unwrap_or(0.0),
            sparsity
        );

        let mut again = heterovdiff("generate --recipe v.safetensors -o again.safetensors");
        again
            .flag("--model", &model)
            .current_dir(&folder)
            .succeeds();
        assert!(read(&folder.join("again.safetensors")) == read(&folder.join("v.safetensors")));
        again
            .flags("--sparsity 0.8")
            .refuses(&["--sparsity", "--recipe"]);
    }
}

#[test]
fn compare_shows_what_another_sparsity_changes() {
    let (model, folder) = (checkpoint(), Folder::new());
    let compare = |flags| {
        let mut command = speck("compare --json --gpu none", &model, &folder);
        command.flags(flags).prints_json()
    };
    assert!(compare("")["paths"]["base"].is_null());
    let report = compare("--sparsity 0.5 --vbench videos");
    folder.write("m.hvd", converted(&[&model, &"--sparsity", &"0.5"]));
    assert_eq!(compare("--artifact m.hvd")["paths"], report["paths"]);
    let [trained, asked] = ["", "--sparsity 0.5"].map(|flags| {
        let mut generate = speck("generate --schedule fp32", &model, &folder);
        let [latent, _] = generate.flags(flags).generates();
        latent
    });
    let change = heterovdiff_reference::metrics::relative_l2(&trained, &asked);
    assert!((report["paths"]["base"]["latent"].number() / change - 1.0).abs() < 1e-6);
    assert!(report["paths"]["npu"]["latent"].number() < change / 3.0);
    for error in report["block_errors"].items() {
        assert!(error["npu"].number() < heterovdiff_reference::bounds::BLOCK_UPDATE_NPU);
    }
    for (path, sparsity) in [("base", 0.8), ("fp32", 0.5), ("npu", 0.5)] {
        let video = folder.join(format!("videos/{path}/boats-0.mp4"));
        let recipe = command(&[&"inspect", &video, &"--json"]).prints_json();
        assert_eq!(recipe["sampling"]["sparsity"], sparsity);
    }
}
