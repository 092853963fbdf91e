"""record.py FOLDER SOURCE BUILD: has a release write its stored files, and records its facts in its folder here."""

import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import facts

STORE = """
braid topo "$source/tests/topology/sample.xml" --dump mesh.xml
PYTHONPATH="$source/tests/topology" python3 -Bc \
  'import machines; print(machines.machine(4, sm=90, nvswitch=18, nics=1))' >given.xml
braid topo given.xml --dump switched.xml
braid plan switched.xml --nodes 2 --dump-graph given.xml

braid tune -n 3 -b 96 -e 96K -f 32 --json tuning.json \
  -c all_reduce,broadcast,reduce,all_gather,reduce_scatter,alltoall,gather,scatter,sendrecv | tail -1 >cost_model.txt
braid run -n 4 -- sh -c 'NCCL_HOSTID=$((RANK / 2)) braid tune -b 4K -e 4K --json tuning_two_hosts.json'
"""


def store(release, braid):
    folder = release / "stored"
    folder.mkdir()
    braid.shell(f'source="{braid.source}"{STORE}', folder)
    # A reader that ignored the graph file would search, and must not find the same: so every channel is reversed.
    graphs = ElementTree.parse(folder / "given.xml")
    for channel in graphs.iter("channel"):
        channel[:] = reversed(channel)
    graphs.write(folder / "given.xml")
    braid.shell("braid plan switched.xml --nodes 2 --graph given.xml --dump-graph graph.xml; rm given.xml", folder)


def listed(braid, command, pattern):
    return re.findall(pattern, braid.shell(f"braid {command}", facts.HERE)[0], re.MULTILINE)


def flags(braid):
    for command in listed(braid, "--help", r"^  ([a-z]+) {2,}[A-Z]"):
        for names in listed(braid, f"{command} --help", r"^  (-\S+)"):
            yield from (f"{command} {flag}" for flag in names.split(","))


def require_all_used(release, braid):
    text = (release / "commands.txt").read_text().replace("\\\n", "")
    named = {line.split()[0] for line in (release / "variables.txt").read_text().splitlines()}
    unused = [name for name in listed(braid, "env", r"^[A-Z]\w+") if name not in named]
    for command, flag in map(str.split, flags(braid)):
        if not re.search(rf"braid ({command}|\$command)( [^\n;|]*)? {flag}(?![\w-])", text):
            unused.append(f"{command} {flag}")
    if unused:
        sys.exit(f"commands.txt and variables.txt do not use {', '.join(unused)}")


def main():
    release, source, build = (Path(each).resolve() for each in sys.argv[1:])
    braid = facts.Braid(source, build)
    require_all_used(release, braid)
    shutil.copytree(source / "include", release / "include", dirs_exist_ok=True)
    if not (release / "stored").exists():
        store(release, braid)
    (release / "recorded").mkdir(exist_ok=True)
    for observe in facts.OBSERVATIONS:
        found = observe(release, braid)
        lines = sorted(found - {each.rpartition(" as ")[0] for each in found})  # A key's type implies the key.
        (release / "recorded" / f"{observe.__name__}.txt").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
