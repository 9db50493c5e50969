//! One parameter at the gradient actor that owns it: its state, its master copy and its update.

use super::Call;
use crate::checkpoint::{Checkpoint, Snapshot, WEIGHT};
use crate::cluster::TensorPart;
use crate::error::Halt;
use crate::layout::even_piece;
use crate::link::{Contents, Port};
use std::ops::Range;
use sternwheel_kernels::{
    DType, Device, DeviceError, Kernel, Launch, RowMove, Rows, Span, SparseRows, Store, Tensor,
    Update, UpdateScalars, host_copy,
};
use sternwheel_stages::{Parameter, ParameterSpec, ParameterUpdate, Usage};

/// Among more replicas than this, a parameter is not cut into pieces of fewer elements than that. There
/// would be a message for every pair of them, with next to nothing in it.
const FEW_REPLICAS: usize = 16;
const PIECE_ELEMENTS: usize = 1024;

/// One replica's piece of every parameter. The later of many replicas have none of a small one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

/// Where a share of a parameter lies. A table with sparse gradients is divided by rows.
pub struct Piece {
    pub weight: Range<usize>,
    pub gradient: Range<usize>,
    /// The part of the step's ids that falls in it.
    pub ids: Range<usize>,
}

pub struct Owned {
    /// Its position in the update plan.
    pub number: usize,
    pub plan: ParameterUpdate,
    /// Which of the step's scalars it takes, and its rule and decay, which a group may have changed.
    pub this_step: (usize, Update),
    /// The owner's uses and then each borrower's, in program order.
    pub uses: Vec<Usage>,
    /// The other sections that read it, in order, each with its number of uses.
    borrowers: Vec<(Port, usize)>,
    len: usize,
    /// The elements in one row.
    width: usize,
    /// What this actor keeps state for, and updates.
    pub share: Share,
    pub state: Vec<Tensor>,
    pub master: Option<Tensor>,
}

fn filled(device: &mut Device, len: usize, value: f32) -> Result<Tensor, DeviceError> {
    if value == 0.0 {
        return device.zeros(DType::F32, &[len]);
    }
    let mut tensor = Tensor::try_zeros(DType::F32, &[len])?;
    tensor.as_mut_slice().fill(value);
    device.place(tensor)
}

/// Copies everything, or only the rows of a width that some ids name.
fn copy<'a>(
    only: Option<(usize, Span<'a>)>,
    (source, from): (Span<'a>, Rows),
    (target, to): (Span<'a>, Rows),
) -> Launch<'a> {
    let Some((width, ids)) = only else { return Launch::new(Kernel::Cast, &[source], &[target]) };
    Launch::new(
        Kernel::Rows(RowMove { width, from, to, store: Store::Set }),
        &[source, ids],
        &[target],
    )
}

impl Owned {
    /// The master, if there is one, starts as zeros.
    pub fn new(
        device: &mut Device,
        number: usize,
        plan: ParameterUpdate,
        spec: &ParameterSpec,
        borrowers: Vec<(Port, &ParameterSpec)>,
        share: Share,
    ) -> Result<Self, DeviceError> {
        let uses = spec
            .uses
            .iter()
            .chain(borrowers.iter().flat_map(|(_, spec)| &spec.uses))
            .copied()
            .collect();
        let borrowers = borrowers.into_iter().map(|(port, spec)| (port, spec.uses.len())).collect();
        let (len, width) = (spec.shape.iter().product(), spec.shape.iter().skip(1).product());
        let mut this = Self {
            number,
            this_step: (0, plan.update),
            plan,
            uses,
            borrowers,
            len,
            width,
            share,
            state: Vec::new(),
            master: None,
        };
        let own = this.weight_range(share).len();
        this.state = this
            .plan
            .update
            .rule
            .state()
            .into_iter()
            .map(|(_, value)| filled(device, own, value))
            .collect::<Result<_, _>>()?;
        this.master = this.plan.has_master.then(|| filled(device, own, 0.0)).transpose()?;
        Ok(this)
    }

    /// Only a lone replica has gradients that are not reduced, and `f32` leaves them as they are.
    pub fn wire(&self) -> DType {
        self.plan.wire.unwrap_or(DType::F32)
    }

    pub fn is_compressed(&self) -> bool {
        self.wire() != DType::F32
    }

    /// The use whose accumulator takes the sum: the first dense one, if there is one.
    fn total_index(&self) -> usize {
        self.uses.iter().position(|&usage| usage == Usage::Dense).unwrap_or(0)
    }

    fn is_sparse(&self) -> bool {
        self.uses[self.total_index()] == Usage::Sparse
    }

    pub fn total<'a>(&self, parameter: &'a Parameter) -> &'a Tensor {
        &parameter.gradients[self.total_index()]
    }

    pub fn total_mut<'a>(&self, parameter: &'a mut Parameter) -> &'a mut Tensor {
        &mut parameter.gradients[self.total_index()]
    }

    /// How many of so many replicas have a piece of it.
    pub fn pieces(&self, replicas: usize) -> usize {
        replicas.min(FEW_REPLICAS.max(self.len / PIECE_ELEMENTS))
    }

    fn weight_range(&self, share: Share) -> Range<usize> {
        let unit = if self.is_sparse() { self.width } else { 1 };
        let (all, pieces) = (self.len / unit, self.pieces(share.count));
        let units = if share.index < pieces {
            even_piece(&(0..all), pieces, share.index)
        } else {
            all..all
        };
        units.start * unit..units.end * unit
    }

    pub fn piece(&self, parameter: &Parameter, share: Share) -> Piece {
        let weight = self.weight_range(share);
        if !self.is_sparse() {
            return Piece { gradient: weight.clone(), weight, ids: 0..0 };
        }
        let before = |element: usize| {
            host_copy::<i64>(&parameter.rows)
                .partition_point(|&id| id < (element / self.width) as i64)
        };
        let ids = before(weight.start)..before(weight.end);
        Piece { gradient: ids.start * self.width..ids.end * self.width, weight, ids }
    }

    /// Whether an update changes only the rows of the step's ids.
    pub fn changes_few_rows(&self) -> bool {
        self.is_sparse() && self.plan.update.keeps_idle_rows()
    }

    /// How one piece of the weight is addressed by id.
    pub fn rows_of(&self, piece: &Piece) -> Rows {
        Rows::Table { first: piece.weight.start / self.width }
    }

    /// Copies, and converts, as much of a piece of the weight as an update changes.
    pub fn copy_changed<'a>(
        &self,
        call: &mut Call,
        ids: Span<'a>,
        source: (Span<'a>, Rows),
        target: (Span<'a>, Rows),
    ) -> Result<(), Halt> {
        let only = self.changes_few_rows().then_some((self.width, ids));
        Ok(call.device.launch_together(&[copy(only, source, target)])?)
    }

    /// Gathers the borrowers' accumulators behind the owner's, and adds them all into one.
    pub fn sum_uses(&self, call: &mut Call, parameter: &mut Parameter) -> Result<(), Halt> {
        for (borrower, uses) in &self.borrowers {
            for _ in 0..*uses {
                parameter.gradients.push(borrower.receive(call)?);
            }
        }
        let total_index = self.total_index();
        for index in (0..self.uses.len()).filter(|&index| index != total_index) {
            let [total, term] =
                parameter.gradients.get_disjoint_mut([total_index, index]).expect("they differ");
            if self.uses[index] == self.uses[total_index] {
                call.add(Span::read(term), Span::write(total))?;
            } else {
                let scatter = RowMove::scatter(self.width);
                call.launch(
                    &Kernel::Rows(scatter),
                    &[Span::read(term), Span::read(&parameter.rows)],
                    &[Span::write(total)],
                )?;
            }
            call.clear(Span::write(term))?;
        }
        Ok(())
    }

    /// The `f32` elements that its update borrows: none, unless it is 16-bit and has no master.
    pub fn stand_in_len(&self, parameter: &Parameter) -> usize {
        let needs_one = parameter.value.dtype() != DType::F32 && self.master.is_none();
        if needs_one { self.weight_range(self.share).len() } else { 0 }
    }

    /// Adds the launches that update this actor's share of the weight.
    pub fn update<'a>(
        &'a mut self,
        parameter: &'a mut Parameter,
        scalars: Span<'a>,
        stand_in: Span<'a>,
        launches: &mut Vec<Launch<'a>>,
    ) {
        let (piece, total) = (self.piece(parameter, self.share), self.total_index());
        let sparse = self
            .is_sparse()
            .then(|| SparseRows { width: self.width, first: piece.weight.start / self.width });
        let is_narrow = parameter.value.dtype() != DType::F32;
        let (rows, ids) = (self.rows_of(&piece), Span::read(&parameter.rows).slice(piece.ids));
        let changed = self.changes_few_rows().then_some((self.width, ids));
        let value = Span::write(&mut parameter.value).slice(piece.weight);
        let weight = match &mut self.master {
            Some(master) => Span::write(master),
            None if is_narrow => {
                let widened = stand_in.slice(0..value.count());
                launches.push(copy(changed, (value, rows), (widened, rows)));
                widened
            }
            None => value,
        };
        let gradient = Span::write(&mut parameter.gradients[total]).slice(piece.gradient);
        let state = self.state.iter_mut().map(Span::write);
        let narrow_copy = (is_narrow && sparse.is_none()).then_some(value);
        let outputs: Vec<_> =
            [weight, gradient].into_iter().chain(state).chain(narrow_copy).collect();
        let (row, update) = self.this_step;
        let scalars = scalars.slice(row * UpdateScalars::LEN..(row + 1) * UpdateScalars::LEN);
        let kernel = Kernel::Update(Update { sparse, ..update });
        launches.push(Launch::new(
            kernel,
            &[scalars, ids][..1 + usize::from(sparse.is_some())],
            &outputs,
        ));
        if is_narrow && sparse.is_some() {
            launches.push(copy(changed, (weight, rows), (value, rows)));
        }
    }

    /// Sends each borrower its cleared accumulators and its copy of the new weight.
    pub fn refresh_borrowers(
        &self,
        call: &mut Call,
        parameter: &mut Parameter,
    ) -> Result<(), Halt> {
        for (borrower, uses) in self.borrowers.iter().rev() {
            let (mut copy, rows) = (borrower.receive(call)?, Rows::Table { first: 0 });
            let (source, target) = (Span::read(&parameter.value), Span::write(&mut copy));
            self.copy_changed(call, Span::read(&parameter.rows), (source, rows), (target, rows))?;
            let theirs = parameter.gradients.len() - uses..;
            for tensor in parameter.gradients.drain(theirs) {
                borrower.send(call, tensor, Contents::Blank)?;
            }
            borrower.send(call, copy, Contents::All)?;
        }
        Ok(())
    }

    pub fn fetch_master(&self, device: &mut Device) -> Result<Option<TensorPart>, DeviceError> {
        let Some(master) = &self.master else { return Ok(None) };
        let (name, start) = (self.plan.name.clone(), self.weight_range(self.share).start);
        Ok(Some(TensorPart { name, start, values: device.fetch(master)? }))
    }

    /// Its master and its state, each with its name in checkpoints.
    fn kept(&mut self) -> impl Iterator<Item = (&'static str, &mut Tensor)> {
        let state =
            self.plan.update.rule.state().into_iter().map(|(name, _)| name).zip(&mut self.state);
        self.master.iter_mut().map(|master| (WEIGHT, master)).chain(state)
    }

    pub fn save(
        &mut self,
        device: &mut Device,
        snapshot: &mut Snapshot,
    ) -> Result<(), DeviceError> {
        let (name, start, is_whole) = (
            self.plan.name.clone(),
            self.weight_range(self.share).start,
            self.share == Share::WHOLE,
        );
        self.kept().try_for_each(|(kind, tensor)| match is_whole {
            true => snapshot.add_share(device, kind, &name, tensor),
            false => snapshot.add(device, (kind, start, &name), tensor, 0..tensor.len()),
        })
    }

    pub fn restore(&mut self, device: &mut Device, checkpoint: &Checkpoint) -> Result<(), Halt> {
        let (name, range) = (self.plan.name.clone(), self.weight_range(self.share));
        self.kept().try_for_each(|(kind, tensor)| {
            let saved = checkpoint.read(kind, &name, range.clone()).map_err(Halt::failed)?;
            Ok(device.write(saved.as_bytes(), tensor)?)
        })
    }

    /// Takes this actor's share of a whole `f32` weight.
    pub fn set_master(&mut self, device: &mut Device, weight: &Tensor) -> Result<(), DeviceError> {
        let own = bytemuck::cast_slice(&weight.as_slice::<f32>()[self.weight_range(self.share)]);
        self.master.as_mut().map_or(Ok(()), |master| device.write(own, master))
    }
}
