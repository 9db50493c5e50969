use super::dropout::kept;
use super::scores::{capped, softmax};
use crate::Attention;

/// The result or, given its gradient, the input's.
pub fn attend(
    sizes: &Attention,
    x: &[f64],
    gradient: Option<&[f64]>,
    counters: Option<&[f64]>,
    y: &mut [f64],
) {
    let &Attention { ref samples, heads, groups, width, scoring, dropout } = sizes;
    let (pitch, scale) = (sizes.pitches()[0], f64::from(scoring.scale));
    let dot = |a: &[f64], b: &[f64]| (0..width).map(|at| a[at] * b[at]).sum::<f64>();
    for job in 0..samples.total() * heads {
        let ([sample, position], head) = (samples.locate(job / heads), job % heads);
        let at =
            |position: usize, column: usize| (samples.start(sample) + position) * pitch + column;
        let (query, [keys, values]) =
            (at(position, head * width), sizes.keys_and_values(head / (heads / groups)));
        let score = |seen| match seen < scoring.first_seen(position) {
            true => (f64::NEG_INFINITY, 0.0),
            false => capped(scale * dot(&x[query..], &x[at(seen, keys)..]), scoring.cap),
        };
        let (scores, bends): (Vec<_>, Vec<_>) = (0..=position).map(score).unzip();
        let (shares, line) = (softmax(&scores), position * heads + head);
        let kept = |seen| {
            dropout
                .zip(counters)
                .map_or(1.0, |(settings, counters)| kept(settings, counters, sample, line, seen))
        };
        let Some(upstream) = gradient.map(|gradient| &gradient[job * width..]) else {
            for (seen, lane) in (0..shares.len() * width).map(|term| (term / width, term % width)) {
                y[job * width + lane] += shares[seen] * kept(seen) * x[at(seen, values) + lane];
            }
            continue;
        };
        let pulls: Vec<_> =
            (0..=position).map(|seen| kept(seen) * dot(upstream, &x[at(seen, values)..])).collect();
        let mean: f64 = shares.iter().zip(&pulls).map(|(share, pull)| share * pull).sum();
        for (seen, lane) in (0..shares.len() * width).map(|term| (term / width, term % width)) {
            let slope = scale * bends[seen] * shares[seen] * (pulls[seen] - mean);
            y[query + lane] += slope * x[at(seen, keys) + lane];
            y[at(seen, keys) + lane] += slope * x[query + lane];
            y[at(seen, values) + lane] += shares[seen] * kept(seen) * upstream[lane];
        }
    }
}
