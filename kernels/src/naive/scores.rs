use crate::Scores;

pub fn softmax(logits: &[f64]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.iter().map(|logit| logit.exp() / total).collect()
}

pub fn softmax_gradient(classes: usize, inputs: &[&[f64]], y: &mut [f64]) {
    let (p, gradient) = (inputs[0], inputs[1]);
    for (at, y) in y.iter_mut().enumerate() {
        for other in (0..classes).map(|class| at - at % classes + class) {
            *y += gradient[other] * p[other] * (f64::from(other == at) - p[at]);
        }
    }
}

pub fn cross_entropy(classes: usize, kind: Scores, inputs: &[&[f64]], y: &mut [f64]) {
    for ((y, scores), &label) in y.iter_mut().zip(inputs[0].chunks(classes)).zip(inputs[1]) {
        *y = match kind {
            Scores::Logits => -softmax(scores)[label as usize].ln(),
            Scores::Probabilities => -scores[label as usize].ln(),
        };
    }
}

pub fn cross_entropy_gradient(classes: usize, kind: Scores, inputs: &[&[f64]], y: &mut [f64]) {
    for (row, (y, scores)) in y.chunks_mut(classes).zip(inputs[0].chunks(classes)).enumerate() {
        let probabilities = softmax(scores);
        for (class, y) in y.iter_mut().enumerate() {
            let target = f64::from(class == inputs[1][row] as usize);
            let slope = match kind {
                Scores::Logits => probabilities[class] - target,
                Scores::Probabilities => -target / scores[class],
            };
            *y = inputs[2][row] * slope;
        }
    }
}

pub fn accuracy(classes: usize, inputs: &[&[f64]], y: &mut [f64]) {
    for ((y, scores), &label) in y.iter_mut().zip(inputs[0].chunks(classes)).zip(inputs[1]) {
        let best =
            (0..classes).fold(0, |best, at| if scores[at] > scores[best] { at } else { best });
        *y = f64::from(best == label as usize);
    }
}

/// A score under any soft cap, and the cap's slope there.
pub fn capped(score: f64, cap: Option<f32>) -> (f64, f64) {
    cap.map(f64::from)
        .map_or((score, 1.0), |cap| (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2)))
}
