//! What a LoRA's trainer wrote beside its tensors: PEFT's settings, or a bare alpha.

use fancy_regex::{Regex, RegexBuilder};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::keys::without_prefixes;
use crate::checkpoint::names::original_layer;
use crate::error::excerpt;
use crate::files::{Location, Settings, Tensors, decode_text};
use crate::{Error, Result};

/// Where Diffusers and finetrainers keep PEFT's settings in a file's metadata.
const PEFT_NOTES: [&str; 2] = ["lora_adapter_metadata", "lora_config"];
/// Where a file's metadata may hold the alpha of all its layers. `ss_network_alpha` is not one:
/// musubi-tuner keeps it when it multiplies the alpha into the factors.
const ALPHA_NOTES: [&str; 4] = [
    "alpha",
    "lora_alpha",
    "network_alpha",
    "transformer.lora_alpha",
];
const METHODS: [&str; 3] = ["LORA", "LOKR", "LOHA"];
/// The others, such as PiSSA, also change the model's own weights, which the file does not record.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// Settings that make an adapter more than a change to the weights that the model has.
const REFUSED: &str = "alora_invocation_tokens arrow_config kasa_config layer_replication \
    monteclora_config target_parameters trainable_token_indices use_bdlora use_qalora";
/// Those that are read here, that the tensors show, or that matter only in training. PEFT itself
/// turns `fan_in_fan_out` off for layers such as Wan's.
const UNDERSTOOD: &str = "alpha alpha_pattern astra_config auto_mapping base_model_name_or_path bias \
    corda_config decompose_both decompose_factor ensure_weight_tying eva_config exclude_modules \
    fan_in_fan_out inference_mode init_lora_weights init_weights layers_pattern layers_to_transform \
    loftq_config lora_alpha lora_bias lora_dropout lora_ga_config megatron_config megatron_core \
    module_dropout modules_to_save peft_type peft_version qalora_group_size r rank_dropout \
    rank_dropout_scale rank_pattern revision runtime_config target_modules task_type use_dora \
    use_effective_conv2d use_rslora velora_config";
/// Diffusers writes up to one for each layer.
const MAX_PATTERNS: usize = 4096;
const MAX_PATTERN_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Training {
    peft: Settings,
    alphas: Vec<Pattern>,
    ranks: Vec<Pattern>,
    noted_alpha: Option<f32>,
}

/// An entry of `alpha_pattern` or `rank_pattern`.
struct Pattern {
    text: String,
    expression: Regex,
    value: f64,
}

/// The first pattern that matches wins, and [`Value`] would sort them.
#[derive(Deserialize)]
#[serde(untagged)]
enum Ordered {
    Object(IndexMap<String, Value>),
    Other(IgnoredAny),
}

impl Training {
    pub(super) fn find(
        file: &Location,
        lora: &Tensors,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let beside = file.parent().find(&["adapter_config.json"]);
        let note = PEFT_NOTES.into_iter().find_map(|key| lora.note(key));
        // A folder of downloads may hold another adapter's settings.
        let is_its_own = file.name().starts_with("adapter_model");
        let mut training = match (note, &beside) {
            (Some(note), _) => Self::parse(lora.label(), note)?,
            (None, Some(config)) if is_its_own => {
                let config = config.open()?;
                let text = decode_text(config.label(), &config.to_vec_within(4 << 20)?)?;
                Self::parse(config.label(), &text)?
            }
            _ => Self::default(),
        };
        training.check(lora, warnings)?;
        if lora.names().any(|key| key.ends_with("alpha")) {
            return Ok(training);
        }
        training.noted_alpha = noted_alpha(lora, warnings)?;
        let has_alpha = is_its_own || note.is_some() || training.noted_alpha.is_some();
        if let Some(config) = beside.filter(|_| !has_alpha) {
            warnings.push(format!(
                "{file} has no alpha, and {config} was not read; if that is its own, name the file \
                 adapter_model.safetensors"
            ));
        }
        Ok(training)
    }

    fn parse(label: &str, text: &str) -> Result<Self> {
        let mut peft = Settings::parse(label, text)?;
        let entries = peft.value.as_object().into_iter().flatten();
        let entries = entries.map(|(key, value)| (without_prefixes(key).to_owned(), value.clone()));
        peft.value = Value::Object(entries.collect());
        let ordered: IndexMap<String, Ordered> =
            serde_json::from_str(text).map_err(|error| Error::damaged(label, error))?;
        let patterns = |name| match ordered
            .iter()
            .find(|(key, _)| without_prefixes(key) == name)
        {
            Some((_, Ordered::Object(entries))) if entries.len() <= MAX_PATTERNS => {
                let pattern = |entry| Pattern::new(entry, &format!("{label}: {name}"));
                entries.iter().map(pattern).collect()
            }
            _ if peft.get(name).is_none() => Ok(Vec::new()),
            _ => bail!("{label}: {name} must be an object of at most {MAX_PATTERNS} patterns"),
        };
        Ok(Self {
            alphas: patterns("alpha_pattern")?,
            ranks: patterns("rank_pattern")?,
            peft,
            noted_alpha: None,
        })
    }

    /// Names every setting that is not applied.
    fn check(&self, lora: &Tensors, warnings: &mut Vec<String>) -> Result<()> {
        let (label, mut unknown) = (&self.peft.label, Vec::new());
        let is_in = |list: &str, key| list.split_whitespace().any(|listed| listed == key);
        for (key, value) in self.peft.value.as_object().into_iter().flatten() {
            let is_among = |known: &[&str]| known.iter().any(|&text| value == text);
            let reason = match key.as_str() {
                _ if !self.is_set(key) => continue,
                "peft_type" if !is_among(&METHODS) => "only LORA, LOKR and LOHA are applied",
                "init_lora_weights" if value != true && !is_among(&PLAIN_INITIALISATIONS) => {
                    "that also changes the model's own weights: save the adapter with PEFT's \
                     path_initial_model_for_weight_conversion"
                }
                "use_dora" if !has_magnitudes(lora) => "the LoRA holds no magnitudes",
                key if is_in(REFUSED, key) => "that is not applied",
                key if is_in(UNDERSTOOD, key) => continue,
                key => {
                    unknown.push(key);
                    continue;
                }
            };
            let message = format!("{label}: {key} is {}; {reason}", excerpt(value, 40));
            return Err(Error::unsupported(message));
        }
        if !unknown.is_empty() {
            let keys = excerpt(unknown.join(", "), 120);
            warnings.push(format!(
                "{label}: unknown settings were not applied: {keys}"
            ));
        }
        Ok(())
    }

    fn is_set(&self, key: &str) -> bool {
        match self.peft.get(key) {
            None | Some(Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(entries)) => !entries.is_empty(),
            Some(_) => true,
        }
    }

    /// Whether some of the model's own tensors were trained, and are in the file.
    pub(super) fn saves_tensors(&self) -> bool {
        self.is_set("modules_to_save") || self.peft.get("bias").is_some_and(|bias| bias != "none")
    }

    /// What multiplies a layer's product. `names` are the layer's in the file and in Diffusers.
    /// `alpha` is its own, and `rank` that of its factors, which a LoKr of two whole matrices lacks.
    pub(super) fn scale(
        &self,
        names: [&str; 2],
        alpha: Option<f32>,
        rank: Option<usize>,
    ) -> Result<f32> {
        let setting = |patterns: &[Pattern], keys| {
            for pattern in patterns {
                if pattern.matches(names, &self.peft.label)? {
                    return Ok(Some(pattern.value));
                }
            }
            self.peft.number(keys)
        };
        let (None, Some(alpha)) = (alpha, setting(&self.alphas, &["lora_alpha", "alpha"])?) else {
            // LyCORIS and ComfyUI scale only what has factors.
            let scaled = alpha.or(self.noted_alpha).zip(rank);
            return Ok(scaled.map_or(1.0, |(alpha, rank)| alpha / rank as f32));
        };
        let rank = match rank {
            Some(rank) => rank as f32,
            None => match setting(&self.ranks, &["r"])? {
                Some(rank @ 1.0..) => rank as f32,
                _ => bail!("{} gives {} no rank r", self.peft.label, names[1]),
            },
        };
        let is_stabilised = self.is_set("use_rslora");
        Ok(alpha as f32 / if is_stabilised { rank.sqrt() } else { rank })
    }
}

impl Pattern {
    fn new((text, value): (&String, &Value), place: &str) -> Result<Self> {
        let shown = excerpt(text, 80);
        let Some(value) = value.as_f64() else {
            bail!("{place} must give {shown} a number");
        };
        // PEFT matches the end of a layer's name, from its start or from a dot on.
        let expression = RegexBuilder::new(&format!(r"^(.*\.)?({text})$"))
            .delegate_size_limit(MAX_PATTERN_BYTES)
            .build();
        match expression {
            Ok(expression) => Ok(Self {
                text: without_prefixes(text.trim_start_matches('^')).to_owned(),
                expression,
                value,
            }),
            Err(why) => bail!("{place} {shown} cannot be matched: {}", excerpt(why, 120)),
        }
    }

    /// A plain name also matches in the other naming scheme, since converters rename only the tensors.
    fn matches(&self, [spelling, layer]: [&str; 2], label: &str) -> Result<bool> {
        let ends = |name: &str| {
            let start = name.strip_suffix(&self.text);
            start.is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        match self.expression.is_match(spelling) {
            Ok(is_match) => Ok(is_match || ends(layer) || ends(&original_layer(layer))),
            Err(why) => bail!("{label}: {}: {why}", excerpt(&self.text, 80)),
        }
    }
}

fn has_magnitudes(lora: &Tensors) -> bool {
    let mut keys = lora.names();
    keys.any(|key| key.contains("lora_magnitude_vector") || key.ends_with("dora_scale"))
}

fn noted_alpha(lora: &Tensors, warnings: &mut Vec<String>) -> Result<Option<f32>> {
    let (label, mut found) = (lora.label(), None);
    for key in ALPHA_NOTES {
        let Some(note) = lora.note(key) else { continue };
        let alpha = note
            .trim()
            .parse()
            .ok()
            .filter(|&alpha: &f32| alpha.is_normal());
        match (found, alpha) {
            (Some((first, known)), Some(alpha)) if known != alpha => {
                bail!("{label}: its metadata has two alphas, {first} {known} and {key} {alpha}")
            }
            (_, Some(alpha)) => found = Some((key, alpha)),
            (_, None) => warnings.push(format!(
                "{label}: the {key} in its metadata, \"{}\", is no alpha and was not applied",
                excerpt(note, 40)
            )),
        }
    }
    Ok(found.map(|(_, alpha)| alpha))
}
