// The sequential part of one direction of one recurrent layer. The input projection before it, and
// the weight gradients after it, are gemms that the caller launches.
//
//   recurrent           y, last_h, last_c, gates, extra,    weight, bias, h0, c0, lengths
//   recurrent_backward  dgates, dextra, previous, dh0, dc0, weight, h0, c0, lengths,
//                       dy, dlast_h, dlast_c, y, gates, extra
//
//   gates, dgates    (N, T, G H), row-major. `gates` comes in as x, the projected input with its
//                    bias, and is overwritten with the activated gates. `dgates` is x's gradient.
//   y, dy            (N, T, H): the state after each step. `y` is row-major. `dy` has any strides,
//                    or is absent for zero.
//   extra, dextra    (N, T, H), row-major, or absent where the table below gives none.
//   previous         (N, T, H), row-major: the state h before each step, so that the gradient of
//                    `weight` is dgates' @ previous, except as the table says.
//   weight, bias     (G H, H) and (G H), row-major. `bias` may be absent.
//   h0, c0           (N, H), row-major, or absent for zeros; as are dlast_h and dlast_c.
//   last_h, last_c   (N, H), row-major, as are dh0 and dc0. Every c is absent but for an LSTM.
//   lengths          int64 (N) with stride 1, or absent for T. Throws `invalid_argument` unless
//                    each is from 0 to T. From its length on, a sequence keeps its state, and
//                    y, extra, dgates, dextra and previous are zero.
//
// Float arrays share one dtype. With the attribute "reverse", steps run from T - 1 down to 0. With
// u = h @ weight' + bias, and x and u cut into G gates, the attribute "cell" is:
//
//   0  G = 1  h = tanh(x + u)
//   1  G = 1  h = relu(x + u)
//   2  LSTM, gates i f g o: g = tanh(x + u), the others sigmoid(x + u); c = f c + i g;
//             h = o tanh(c). extra is c.
//   3  GRU, gates r z n: r and z = sigmoid(x + u); n = tanh(x + r u); h = n + z (h - n).
//             extra is n's part of u, and dextra its gradient: n's rows of the weight's gradient
//             are dextra' @ previous.
//   4  GRUv3: as GRU, with n = tanh(x + (r h) @ weight' + bias). extra is r h: n's rows of the
//             weight's gradient are dgates' @ extra.
#include "cpu/library.h"
