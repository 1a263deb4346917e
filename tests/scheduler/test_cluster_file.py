import pytest

from scheduler.cluster_file import ClusterFileError, parse
from scheduler.sim import cluster

CLEAN = """[[nodes]]
name = "n"
count = 2
gpu_type = "a100"
gpus = 8
gpu_memory_gib = 80
rack = "é"
"""


def test_a_count_numbers_the_nodes():
    assert [(n.name, n.gpus, n.gpu_memory_mib) for n in parse(CLEAN.encode())] == [
        ("n-1", 8, 81920),
        ("n-2", 8, 81920),
    ]
    assert parse(CLEAN.replace("count = 2", "").encode())[0].name == "n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("= 2", '=\N{NO-BREAK SPACE}"2"').encode(),
        CLEAN.replace("nodes", "Nodes").replace("gpus", "GPUs").replace("a100", "A100").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(saved):
    assert parse(saved) == parse(CLEAN.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no [[nodes]]"),
        ("[[nodes]\n", "line 1"),
        (CLEAN.replace("gpus", "gpu"), "table 1: unknown key 'gpu'; did you mean gpus"),
        (CLEAN.replace("= 8\n", "= -8\n"), "gpus must be a whole number from 0 to 64, not -8"),
        (CLEAN.replace("80", "nan"), "gpu_memory_gib must be a number"),
        (CLEAN.replace('"n"', '"../n"'), "name must be"),
        (CLEAN + "sharing = true", 'sharing must be "never", "team" or "anyone", not True'),
        (CLEAN + CLEAN, "table 2: the name 'n-1' is used twice"),
    ],
)
def test_a_bad_file_names_the_cause(text, cause):
    with pytest.raises(ClusterFileError) as caught:
        parse(text.encode())
    assert cause in str(caught.value)


def test_a_node_is_shared_within_a_team_unless_the_file_says_otherwise():
    for more, sharing in (("", "team"), ('sharing = "Never"', "never")):
        assert {n.sharing for n in cluster.nodes(parse((CLEAN + more).encode()))} == {sharing}
