//! Two bare processes that exchange the same blocks over loopback TCP: half the depth in each
//! vectored call, two such batches in flight, each side polling on a core of its own.

use std::iter::once;
use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use zcstore_harness::Process;
use zcstore_os::{Memory, Span, receive_spans, send_spans};

use crate::load::{Kind, Load};
use crate::rig::Rig;

/// A batch opens with the number of each of its blocks.
type BlockNumber = [u8; 4];

pub fn iops(rig: &Rig, Load { kind, depth, bytes, capacity }: Load) -> Result<f64> {
    let batch = depth / 2;
    let part = format!("tcp-server {} {batch} {bytes} {capacity}", kind.name());
    let server = Process::spawn(&mut super::child(&part, rig.target_cpu)?);
    let stream = TcpStream::connect(server.prints(":"))?;
    stream.set_nodelay(true)?;

    super::on_cpu(rig.host_cpu, || {
        let buffers = &super::volume(2 * batch * bytes)?;
        let half = |half: usize| half * batch..(half + 1) * batch;
        let mut rng = fastrand::Rng::with_seed(0);
        let mut numbers = vec![BlockNumber::default(); batch];
        let mut ask = |which: usize| {
            numbers.fill_with(|| rng.u32(..(capacity / bytes) as u32).to_le_bytes());
            let payload =
                half(which).filter(|_| kind == Kind::Write).map(|it| block(buffers, it, bytes));
            let head = Span::from(numbers.as_flattened_mut());
            send_all(&stream, once(head).chain(payload))
        };
        ask(0)?;
        ask(1)?;
        let mut turns = (0..2).cycle();
        super::rate(rig, || {
            let which = turns.next().unwrap_or_default();
            match kind {
                Kind::Read => {
                    receive_all(&stream, half(which).map(|it| block(buffers, it, bytes)))?
                }
                Kind::Write => receive_all(&stream, once([0].as_mut_slice().into()))?,
            }
            ask(which).map(|()| batch)
        })
    })
}

pub fn serve(kind: Kind, batch: usize, bytes: usize, capacity: usize) -> Result<()> {
    let volume = super::volume(capacity)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?);
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    let mut numbers = vec![BlockNumber::default(); batch];
    loop {
        receive_all(&stream, once(numbers.as_flattened_mut().into()))?;
        let blocks = numbers
            .iter()
            .map(|&number| block(&volume, u32::from_le_bytes(number) as usize, bytes));
        match kind {
            Kind::Read => send_all(&stream, blocks)?,
            Kind::Write => {
                receive_all(&stream, blocks)?;
                send_all(&stream, once([0].as_mut_slice().into()))?;
            }
        }
    }
}

fn block(memory: &Memory, index: usize, bytes: usize) -> Span<'_> {
    memory.span((index * bytes) as u64, bytes).expect("the client stays inside")
}

fn send_all<'a>(stream: &TcpStream, spans: impl Iterator<Item = Span<'a>> + Clone) -> Result<()> {
    move_all(spans.clone(), |done| send_spans(stream, spans.clone(), done))
}

fn receive_all<'a>(
    stream: &TcpStream,
    spans: impl Iterator<Item = Span<'a>> + Clone,
) -> Result<()> {
    move_all(spans.clone(), |done| receive_spans(stream, spans.clone(), done))
}

fn move_all<'a>(
    spans: impl Iterator<Item = Span<'a>>,
    call: impl Fn(usize) -> std::io::Result<Option<usize>>,
) -> Result<()> {
    let (bytes, mut done) = (spans.map(Span::bytes).sum(), 0);
    while done < bytes {
        let moved = call(done).context("the bare exchange failed")?;
        ensure!(moved != Some(0), "the other side has gone");
        done += moved.unwrap_or(0);
    }
    Ok(())
}
