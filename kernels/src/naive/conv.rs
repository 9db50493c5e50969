use super::elementwise::activate;
use super::unravel;
use crate::{Activation, Conv};

/// Visits each product of a convolution with its positions in the features, image and weight.
pub fn each_term(conv: &Conv, mut visit: impl FnMut(usize, usize, usize)) {
    let ([height, width], [window_height, window_width]) = (conv.image, conv.window);
    let shape = [conv.samples, conv.filters, conv.output()[0], conv.output()[1]];
    let taps = conv.channels * window_height * window_width;
    for feature in 0..shape.iter().product() {
        let at = unravel(feature, &shape);
        for tap in 0..taps {
            let channel = tap / (window_height * window_width);
            let row = at[2] * conv.stride[0] + tap / window_width % window_height;
            let column = at[3] * conv.stride[1] + tap % window_width;
            let row = row.wrapping_sub(conv.padding[0]);
            let column = column.wrapping_sub(conv.padding[1]);
            if row < height && column < width {
                let pixel = ((at[0] * conv.channels + channel) * height + row) * width + column;
                visit(feature, pixel, at[1] * taps + tap);
            }
        }
    }
}

pub fn conv(conv: &Conv, activation: Option<Activation>, inputs: &[&[f64]], y: &mut [f64]) {
    each_term(conv, |feature, pixel, tap| y[feature] += inputs[0][pixel] * inputs[1][tap]);
    let plane = conv.output()[0] * conv.output()[1];
    for (at, y) in y.iter_mut().enumerate() {
        *y += inputs.get(2).map_or(0.0, |bias| bias[at / plane % conv.filters]);
        *y = activation.map_or(*y, |activation| activate(activation, *y));
    }
}
