//! The results, as a table or JSON.

use std::{fmt, time::Duration};

use adreno_kernels::Traffic;
use heterovdiff::host::gpu::Gpu;
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    device: String,
    kernels: String,
    ceiling_tops: f64,
    pub sizes: Vec<Size>,
}

#[derive(Serialize)]
pub struct Size {
    pub tokens: usize,
    pub rows: Vec<Row>,
    pub variants: Vec<Row>,
    pub trajectory: Option<Trajectory>,
    pub fastwan: Option<FastWan>,
    pub attention_scratch_bytes: usize,
    pub block_scratch_bytes: usize,
    pub longest_dispatch_seconds: f64,
}

/// The same block with sparse self-attention and its gate. Operations count every cube as equally likely.
#[derive(Serialize)]
pub struct FastWan {
    pub sparsity: f64,
    pub lists: Lists,
    /// Dense self-attention's time over that of the sparse one with its selection.
    pub speed_up: f64,
    pub rows: Vec<Row>,
    pub trajectory: Option<Trajectory>,
    pub block_scratch_bytes: usize,
}

/// What the selection chose, as means over the lists.
#[derive(Serialize)]
pub struct Lists {
    pub cubes: usize,
    pub chosen_cubes: f64,
    /// Of adjacent cubes.
    pub stretches: f64,
    /// That a query sees.
    pub share_of_keys: f64,
}

#[derive(Serialize)]
pub struct Trajectory {
    pub blocks: usize,
    #[serde(flatten)]
    pub row: Row,
    pub wall_seconds: f64,
    pub copied_weight_bytes: usize,
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub seconds: f64,
    tops: f64,
    share_of_ceiling: f64,
    /// On an Adreno 830, if work-groups that run together share what they fetch.
    modelled_dram_bytes: Option<u64>,
    /// If they share nothing.
    modelled_dram_bytes_unshared: Option<u64>,
    /// A lane's private memory in the stage's busiest kernel, as the driver reports it.
    spilled_bytes: Option<usize>,
}

impl Report {
    pub fn new(gpu: &Gpu, ceiling: f64) -> Self {
        let session = gpu.session();
        let (device, kernels) = (
            session.launcher.device().to_string(),
            session.kernels.to_string(),
        );
        Self {
            device,
            kernels,
            ceiling_tops: ceiling / 1e12,
            sizes: Vec::new(),
        }
    }
}

impl Row {
    pub fn new(
        name: String,
        operations: u64,
        time: Duration,
        ceiling: f64,
        traffic: Option<Traffic>,
    ) -> Self {
        let rate = operations as f64 / time.as_secs_f64();
        Self {
            name,
            seconds: time.as_secs_f64(),
            tops: rate / 1e12,
            share_of_ceiling: rate / ceiling,
            modelled_dram_bytes: traffic.map(|traffic| traffic.shared),
            modelled_dram_bytes_unshared: traffic.map(|traffic| traffic.unshared),
            spilled_bytes: None,
        }
    }

    pub fn spilling(self, spilled_bytes: Option<usize>) -> Self {
        Self {
            spilled_bytes,
            ..self
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "device:  {}\nkernels: {}", self.device, self.kernels)?;
        writeln!(
            f,
            "ceiling: {:.3} TOP/s of dot products alone",
            self.ceiling_tops
        )?;
        writeln!(
            f,
            "DRAM is modelled for an Adreno 830: with and without sharing between work-groups."
        )
    }
}

fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = format!("{} tokens", self.tokens);
        writeln!(
            f,
            "\n{title:<58}{:>10}{:>9}{:>9}{:>16}",
            "ms", "TOP/s", "ceiling", "DRAM GB"
        )?;
        let trajectory = self.trajectory.iter().map(|trajectory| &trajectory.row);
        self.rows
            .iter()
            .chain(trajectory)
            .chain(&self.variants)
            .try_for_each(|row| writeln!(f, "{row}"))?;
        if let Some(Trajectory {
            wall_seconds,
            copied_weight_bytes,
            ..
        }) = self.trajectory
        {
            let copied = mebibytes(copied_weight_bytes);
            writeln!(
                f,
                "The trajectory took {wall_seconds:.2} s by the host's clock; {copied:.0} MiB of weights were copied."
            )?;
        }
        writeln!(
            f,
            "Scratch: {:.0} MiB for attention, {:.0} MiB for a block. Longest dispatch: {:.1} ms.",
            mebibytes(self.attention_scratch_bytes),
            mebibytes(self.block_scratch_bytes),
            1e3 * self.longest_dispatch_seconds,
        )?;
        self.fastwan.iter().try_for_each(|it| write!(f, "{it}"))
    }
}

impl fmt::Display for FastWan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "FastWan, at a sparsity of {}:", self.sparsity)?;
        let trajectory = self.trajectory.iter().map(|trajectory| &trajectory.row);
        (self.rows.iter().chain(trajectory)).try_for_each(|row| writeln!(f, "{row}"))?;
        let Lists {
            cubes,
            chosen_cubes,
            stretches,
            share_of_keys,
        } = self.lists;
        writeln!(
            f,
            "A list has {chosen_cubes:.0} of {cubes} cubes in {stretches:.0} stretches, and {:.1}% of the keys. Scratch: {:.0} MiB.",
            100.0 * share_of_keys,
            mebibytes(self.block_scratch_bytes),
        )?;
        writeln!(
            f,
            "With its selection, sparse self-attention is {:.2} times as fast as dense.",
            self.speed_up
        )
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<58}{:>10.3}", self.name, 1e3 * self.seconds)?;
        if self.tops > 0.0 {
            write!(
                f,
                "{:>9.2}{:>8.1}%",
                self.tops,
                100.0 * self.share_of_ceiling
            )?;
        } else {
            write!(f, "{:18}", "")?;
        }
        let mut traffic = self
            .modelled_dram_bytes
            .into_iter()
            .chain(self.modelled_dram_bytes_unshared);
        traffic.try_for_each(|bytes| write!(f, "{:>8.2}", bytes as f64 / 1e9))?;
        match self.spilled_bytes {
            Some(bytes @ 1..) => write!(f, "  spills {bytes} bytes"),
            _ => Ok(()),
        }
    }
}
