//! What GPUs of several processes can do together.

/// What to do with a tensor. Pieces are equal, one for each member in order, and all is in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// To this member, which must receive as many elements of the same type.
    Send(usize),
    /// From this member. Sends and receives pair up in order.
    Receive(usize),
    /// Every member gets the sum.
    Sum,
    /// Each gets its own piece of the sum.
    SumPieces,
    /// Each gets the others' pieces.
    GatherPieces,
}
