import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from voxrt._native import RingBuffer


@given(st.integers(1, 20), st.lists(st.tuples(st.booleans(), st.integers(0, 25))))
def test_behaves_as_a_bounded_queue(capacity, steps):
    ring, held, dropped, counter = RingBuffer(capacity), [], 0, 0
    for writes, count in steps:
        if writes:
            block = list(range(counter, counter := counter + count))
            ring.write(np.array(block, np.float32))
            if len(held) + count <= capacity:
                held += block
            else:
                dropped += count
        else:
            assert ring.read(count).tolist() == held[:count]
            del held[:count]
        assert len(ring) == len(held)
    assert (ring.take_dropped(), ring.take_dropped()) == (dropped, 0)
