"""Packed weights on two CPU ranks. parallel_ranks.py has the checks."""

from backends import output_of, start_python


def test_two_ranks(tmp_path):
    program = "import runpy; runpy.run_module('parallel_ranks', run_name='__main__')"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "2"}
    ranks = [
        start_python(program, rank, tmp_path, **environment, RANK=str(rank), LOCAL_RANK=str(rank))
        for rank in range(2)
    ]
    try:
        assert [output_of(process).splitlines()[-1] for process in ranks] == ["done", "done"]
    finally:
        for process in ranks:
            process.kill()
