//! Work requests that wait to be posted together.
//!
//! RDMA operations on adjacent memory of the peer become one, which gathers from or scatters to
//! several places of ours. That saves a work request, and an acknowledgement or a READ request.

use std::ptr::null_mut;

use zcstore_verbs_sys as sys;

use crate::Remote;

/// The longest operation that joining makes. Beyond this, a work request's own cost does not count.
const JOINED_BYTES: u32 = 64 << 10;

/// The work for a send queue.
pub struct SendChain {
    requests: Vec<sys::ibv_send_wr>,
    /// Those of each request in turn.
    elements: Vec<sys::ibv_sge>,
    /// The peer's memory that the last request covers, if that is an RDMA operation.
    last_range: Option<(Remote, u32)>,
    max_elements: usize,
    max_bytes: u32,
}

impl SendChain {
    pub fn new(requests: usize, max_elements: usize, max_message: u32) -> Self {
        Self {
            requests: Vec::with_capacity(requests),
            elements: Vec::with_capacity(requests * max_elements),
            last_range: None,
            max_elements,
            max_bytes: max_message.min(JOINED_BYTES),
        }
    }

    #[inline]
    pub fn push(&mut self, wr_id: u64, opcode: u32, element: Option<sys::ibv_sge>) {
        let num_sge = element.is_some().into();
        self.requests.push(sys::ibv_send_wr { wr_id, opcode, num_sge, ..Default::default() });
        self.elements.extend(element);
        self.last_range = None;
    }

    /// Makes the last request an operation on this memory of the peer.
    #[inline]
    pub fn aim_last(&mut self, remote: Remote, bytes: u32) {
        self.last_range = Some((remote, bytes));
        self.last().wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
            remote_addr: remote.address,
            rkey: remote.key,
        };
    }

    /// Adds an RDMA operation to the last request, if it can. Returns whether it did.
    #[inline]
    pub fn join(&mut self, opcode: u32, element: sys::ibv_sge, remote: Remote) -> bool {
        let (Some(last), Some((start, bytes))) = (self.requests.last_mut(), self.last_range) else {
            return false;
        };
        let (count, joined_bytes) = (last.num_sge as usize, bytes.saturating_add(element.length));
        if last.opcode != opcode || count == self.max_elements || joined_bytes > self.max_bytes {
            return false;
        }
        let (start, position) = if start.at(bytes.into()) == remote {
            (start, self.elements.len())
        } else if remote.at(element.length.into()) == start {
            (remote, self.elements.len() - count)
        } else {
            return false;
        };
        last.num_sge += 1;
        self.elements.insert(position, element);
        self.aim_last(start, joined_bytes);
        true
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// # Panics
    ///
    /// If the chain is empty.
    #[inline]
    pub fn last(&mut self) -> &mut sys::ibv_send_wr {
        self.requests.last_mut().expect("a request has been pushed")
    }

    /// Points each request at its elements and its successor, and returns the first. The pointers
    /// are valid until the chain is next used.
    pub fn link(&mut self) -> Option<*mut sys::ibv_send_wr> {
        let (elements, mut position) = (self.elements.as_mut_ptr(), self.elements.len());
        let mut next = null_mut();
        for request in self.requests.iter_mut().rev() {
            position -= request.num_sge as usize;
            (request.sg_list, request.next) = (elements.wrapping_add(position), next);
            next = request;
        }
        (!next.is_null()).then_some(next)
    }

    /// Returns how many requests there were.
    pub fn clear(&mut self) -> usize {
        self.last_range = None;
        self.elements.clear();
        self.requests.drain(..).len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: u32 = sys::IBV_WR_RDMA_WRITE;

    /// Takes operations on blocks of the peer, each with an opcode and a key. For each request that
    /// results, gives its blocks in the order of its elements.
    fn requests(block_bytes: u32, operations: &[(u32, u32, u64)]) -> Vec<Vec<u64>> {
        let mut chain = SendChain::new(operations.len(), 3, 16 << 10);
        for &(opcode, key, block) in operations {
            let element = sys::ibv_sge { addr: block, length: block_bytes, lkey: 0 };
            let remote = Remote { address: block * u64::from(block_bytes), key };
            if !chain.join(opcode, element, remote) {
                chain.push(0, opcode, Some(element));
                chain.aim_last(remote, block_bytes);
            }
            let count = chain.last().num_sge as usize;
            let first_block = chain.elements[chain.elements.len() - count].addr;
            assert_eq!(chain.last_range.unwrap().0.address, first_block * u64::from(block_bytes));
        }
        chain.link();
        let blocks = |request: &sys::ibv_send_wr| {
            let first = chain.elements.iter().position(|it| std::ptr::eq(it, request.sg_list));
            let first = first.unwrap();
            chain.elements[first..][..request.num_sge as usize].iter().map(|it| it.addr).collect()
        };
        chain.requests.iter().map(blocks).collect()
    }

    fn writes(block_bytes: u32, blocks: &[u64]) -> Vec<Vec<u64>> {
        requests(block_bytes, &blocks.iter().map(|&it| (WRITE, 1, it)).collect::<Vec<_>>())
    }

    #[test]
    fn neighbours_on_either_side_are_joined_in_the_peers_order() {
        assert_eq!(writes(512, &[9, 5, 6, 4, 20, 19]), [vec![9], vec![4, 5, 6], vec![19, 20]]);
    }

    #[test]
    fn a_request_keeps_within_the_elements_and_the_length_that_the_device_allows() {
        assert_eq!(writes(512, &[1, 2, 3, 4]), [vec![1, 2, 3], vec![4]]);
        assert_eq!(writes(8 << 10, &[1, 2, 3]), [vec![1, 2], vec![3]]);
    }

    #[test]
    fn another_direction_or_key_is_not_joined() {
        let operations = [(WRITE, 1, 1), (WRITE, 2, 2), (sys::IBV_WR_RDMA_READ, 2, 3)];
        assert_eq!(requests(512, &operations), [[1], [2], [3]]);
    }

    #[test]
    fn an_operation_never_passes_a_send() {
        let (mut chain, remote) = (SendChain::new(2, 3, 4096), Remote { address: 0, key: 1 });
        let element = sys::ibv_sge { addr: 0, length: 64, lkey: 0 };
        chain.push(1, WRITE, Some(element));
        chain.aim_last(remote, 64);
        chain.push(2, sys::IBV_WR_SEND, Some(element));
        assert!(!chain.join(WRITE, element, remote.at(64)));
    }
}
