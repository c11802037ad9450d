from backends import output_of, start_python


def test_two_ranks(tmp_path):
    """One rank imports DTensor before fusedops, and the other after."""
    program = "import runpy; runpy.run_module('sharded_ranks', run_name='__main__')"
    ranks = [
        start_python(
            first + program,
            rank,
            tmp_path / "store",
            GLOO_SOCKET_IFNAME="lo",
            CUDA_VISIBLE_DEVICES="",
        )
        for rank, first in enumerate(["import torch.distributed.tensor; ", ""])
    ]
    try:
        assert [output_of(process) for process in ranks] == ["done", "done"]
    finally:
        for process in ranks:
            process.kill()
