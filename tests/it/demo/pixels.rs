//! Finds a shape's colour and direction from the pixels alone.

/// The paints of `demo/training/clips.py`, from 0 to 1.
pub const COLOURS: [(&str, [f32; 3]); 6] = [
    ("red", [0.92, 0.16, 0.14]),
    ("orange", [0.98, 0.55, 0.10]),
    ("yellow", [0.96, 0.92, 0.20]),
    ("green", [0.18, 0.80, 0.28]),
    ("blue", [0.18, 0.45, 0.98]),
    ("purple", [0.72, 0.25, 0.90]),
];
pub const DIRECTIONS: [(&str, [f32; 2]); 4] = [
    ("left", [-1.0, 0.0]),
    ("right", [1.0, 0.0]),
    ("up", [0.0, -1.0]),
    ("down", [0.0, 1.0]),
];
/// The background's brightest channel is 0.16, and a paint's is at least 0.8.
const LIT: f32 = 0.5;
/// A trained shape covers 800 to 1,150 pixels.
const AREAS: std::ops::Range<f32> = 400.0..2000.0;
/// Half of the 48 pixels that a trained shape travels.
const LEAST_TRAVEL: f32 = 24.0;
/// Less than half the distance between the closest paints.
const COLOUR_TOLERANCE: f32 = 0.18;

/// A colour and a direction.
pub type Sighting = (&'static str, &'static str);

/// The mean of the lit pixels of a frame.
struct Blob {
    centre: [f32; 2],
    colour: [f32; 3],
}

/// `None` unless every frame has a shape of one paint, which never turns back and travels along
/// one axis. `video` is `[1][3][frames][height][width]`.
pub fn look(shape: &[usize], video: &[f32]) -> Option<Sighting> {
    let (width, area) = (shape[4], shape[3] * shape[4]);
    let planes =
        |frame| [0, 1, 2].map(|channel| &video[(channel * shape[2] + frame) * area..][..area]);
    let blobs: Vec<Blob> = (0..shape[2])
        .map(|frame| blob(planes(frame), width))
        .collect::<Option<_>>()?;

    let is_painted = |blob: &Blob, paint: &[f32; 3]| {
        let squares = blob.colour.iter().zip(paint).map(|(a, b)| (a - b).powi(2));
        squares.sum::<f32>().sqrt() < COLOUR_TOLERANCE
    };
    let (colour, _) = COLOURS
        .iter()
        .find(|(_, paint)| blobs.iter().all(|blob| is_painted(blob, paint)))?;
    let (direction, _) = DIRECTIONS.iter().find(|&&(_, [x, y])| {
        let (first, last) = (&blobs[0], &blobs[blobs.len() - 1]);
        let along = |blob: &Blob| blob.centre[0] * x + blob.centre[1] * y;
        let across = |blob: &Blob| blob.centre[0] * y + blob.centre[1] * x;
        let (travel, drift) = (along(last) - along(first), across(last) - across(first));
        travel > LEAST_TRAVEL && drift.abs() < travel / 2.0 && blobs.iter().map(along).is_sorted()
    })?;
    Some((colour, direction))
}

fn blob(planes: [&[f32]; 3], width: usize) -> Option<Blob> {
    let (mut count, mut centre, mut colour) = (0.0, [0.0; 2], [0.0; 3]);
    for (at, ((&red, &green), &blue)) in planes[0].iter().zip(planes[1]).zip(planes[2]).enumerate()
    {
        if red.max(green).max(blue).midpoint(1.0) > LIT {
            count += 1.0;
            centre = [
                centre[0] + (at % width) as f32,
                centre[1] + (at / width) as f32,
            ];
            colour = [colour[0] + red, colour[1] + green, colour[2] + blue];
        }
    }
    AREAS.contains(&count).then(|| Blob {
        centre: centre.map(|sum| sum / count),
        colour: colour.map(|sum| (sum / count).midpoint(1.0)),
    })
}

#[test]
fn the_check_sees_a_drawn_square_and_nothing_else() {
    const SHAPE: [usize; 5] = [1, 3, 3, 96, 96];
    let drawn = |paint: [f32; 3], corners: [[usize; 2]; 3], side: usize| {
        let mut video = vec![-0.8; SHAPE.iter().product()];
        for (plane, pixels) in video.chunks_mut(96 * 96).enumerate() {
            let [x, y] = corners[plane % 3];
            for row in pixels.chunks_mut(96).skip(y).take(side) {
                row[x..x + side].fill(2.0 * paint[plane / 3] - 1.0);
            }
        }
        look(&SHAPE, &video)
    };
    let (blue, rising) = (COLOURS[4].1, [[9, 60], [9, 40], [9, 20]]);
    assert_eq!(drawn(blue, rising, 30), Some(("blue", "up")));
    assert_eq!(
        drawn(COLOURS[1].1, [[0, 5], [20, 5], [40, 5]], 30),
        Some(("orange", "right"))
    );
    assert_eq!(drawn([1.0; 3], rising, 30), None, "white");
    assert_eq!(drawn(blue, rising, 5), None, "a speck");
    assert_eq!(drawn(blue, [[9, 40]; 3], 30), None, "still");
    assert_eq!(
        drawn(blue, [[0, 0], [20, 20], [40, 40]], 30),
        None,
        "diagonal"
    );
    assert_eq!(
        drawn(blue, [[0, 0], [60, 0], [40, 0]], 30),
        None,
        "turning back"
    );
}
