import pytest

from benchmarks.packing import fgd, openb, protocol
from benchmarks.packing.__main__ import main

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,8000,1000,2,T4\nb,4000,1000,1,G2\nc,1000,1000,0,\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = [
    "pair,3152,100,2,1000,",
    "large,1000,0,1,810,G2|P100",
    "dropped,1000,100,1,200,",
    "wrong-type,100,100,1,100,A10",
    "cpus,1000,100,0,0,",
    "small,3000,100,1,190,",
]


def placements(folder, pods):
    files = {"nodes": NODES, "pods": HEADER + "\n".join(pods), "placements": ""}
    for name, text in files.items():
        (folder / name).write_text(text)
    main([f"--{name}={folder / name}" for name in files])
    return (folder / "placements").read_text().splitlines()


def test_pods_are_placed_in_order_and_those_that_do_not_fit_are_dropped(tmp_path):
    rows = ["name,node,gpus", "pair,a,0|1", "large,b,0", "cpus,c,", "small,b,0"]
    assert placements(tmp_path, PODS) == rows


@pytest.mark.parametrize(
    ("pod", "error"),
    [
        ("p,1,1,2,500,", "line 3: gpu_milli must be 1000 for a pod of several GPUs"),
        ("p,many,1,1,500,", "line 3: cpu_milli must be a plain number"),
        ("pair,1,1,1,500,", "line 3: pair is also on line 2"),
    ],
)
def test_a_bad_row_is_named(tmp_path, pod, error):
    with pytest.raises(SystemExit, match=error):
        placements(tmp_path, [PODS[0], pod])


@pytest.mark.parametrize("copies", [1, 50])
def test_a_list_is_cut_or_filled_to_ask_for_130_percent(copies):
    pods = openb.read_pods(f"{HEADER}p,1,1,1,100,".encode()) * copies
    assert len(protocol.arrivals(openb.read_nodes(NODES.encode()), pods, seed=1)) == 39


def test_fgd_leaves_the_gap_that_the_usual_share_fits():
    nodes = openb.read_nodes(b"sn,cpu_milli,memory_mib,gpu,model\na,8000,1000,2,T4")
    for usual, joined in ((400, 1), (550, 0)):
        shares = [600, 450, 150, *[usual] * 60]
        rows = (f"p{n},1,1,1,{share}," for n, share in enumerate(shares))
        slots = list(fgd.by_fgd(nodes, openb.read_pods((HEADER + "\n".join(rows)).encode())))
        assert slots[2].gpus == slots[joined].gpus != slots[1 - joined].gpus
        assert [slot is not None for slot in slots[3:6]] == [True, usual == 400, False]


def test_a_mix_is_drawn_to_ask_for_the_part_that_it_names():
    pods = openb.read_pods((HEADER + "\n".join(PODS)).encode()) * 400
    drawn = protocol.changed(pods, "shares-60")
    shares = sum(pod.request.share for pod in drawn)
    assert shares / sum(pod.thousandths for pod in drawn) == pytest.approx(0.6, abs=0.03)
    with pytest.raises(ValueError, match="needs GPU pods of that kind"):
        protocol.changed(pods[:1], "shares-60")
