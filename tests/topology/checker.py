"""Checks that a graph file overbooks no link of a topology file: checker.py TOPOLOGY.xml GRAPH.xml [NODES]

It shares no code with Braid, and finds routes another way: by climbing the PCI tree. It knows NVLink, NVSwitch,
PCIe, links between CPUs and NICs under NCCL's default settings, and refuses chip links, POWER and joined switches.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

LANE = {2.5: 0.1875, 5: 0.375, 8: 0.75, 16: 1.5, 32: 3, 64: 6}


def load(path):
    return ElementTree.fromstring(Path(path).read_text().replace(' =""', "").strip())


def per_nvlink(sm):
    return 40.1 if sm >= 100 else 20.6 if sm >= 90 else 12 if sm == 86 else 18 if 60 <= sm < 70 else 20


def between_cpus(cpu):
    if cpu.get("vendor") == "GenuineIntel":
        model = int(cpu.get("modelid"))
        return 40 if model >= 0xCF else 22 if model >= 0x8F else 10 if model >= 0x55 else 6
    return 16 if cpu.get("vendor") == "AuthenticAMD" else 6 if cpu.get("arch") == "arm64" else 5000


def is_broadcom_pair(upper, lower):
    ids = [
        "".join(pci.get(key, "0x----")[2:] for key in ("vendor", "device", "subsystem_vendor", "subsystem_device"))[:13]
        for pci in (upper, lower)
    ]
    return ids in (["1000c0101000a"] * 2, ["1000c03010000", "1000c03010001"])


class Machine:
    """Links are pairs of names. A device's `chain` names all that is above it, from its CPU down to itself."""

    def __init__(self, system):
        self.capacity = Counter()
        self.chain = {}
        self.gpus = {}
        self.ports = {}
        self.cpus = {f"cpu {cpu.get('numaid')}": cpu for cpu in system.findall("cpu")}
        if any(system.findall(query) for query in (".//c2c", ".//pcilink", "cpu[@arch='ppc64']")):
            raise ValueError("the checker does not know this kind of machine")
        for name, cpu in self.cpus.items():
            self.descend(cpu, [name], None)
            for other in self.cpus:
                self.capacity[name, other] = between_cpus(cpu)
        places = {chain[-1]: dev for (kind, dev), chain in self.chain.items() if kind == "gpu"}
        for dev, gpu in self.gpus.items():
            for link in gpu.findall("nvlink"):
                bandwidth = int(link.get("count")) * per_nvlink(int(gpu.get("sm")))
                if link.get("tclass").startswith("0x03"):
                    self.capacity[f"gpu {dev}", f"gpu {places.get(link.get('target').lower())}"] += bandwidth
                else:
                    self.capacity[f"gpu {dev}", "nvswitch"] += bandwidth
                    self.capacity["nvswitch", f"gpu {dev}"] += bandwidth

    def join(self, chain, name, bandwidth):
        self.capacity[chain[-1], name] = self.capacity[name, chain[-1]] = bandwidth
        return [*chain, name]

    def descend(self, element, chain, upper):
        for gpu in element.findall("gpu"):
            self.gpus.setdefault(int(gpu.get("dev")), gpu)
            self.chain["gpu", int(gpu.get("dev"))] = chain
        for net in element.findall("nic/net"):
            dev = int(net.get("dev"))
            if dev not in self.ports:
                self.ports[dev] = net
                nic = chain if element.tag == "pci" else self.join(chain, f"nic of {chain[0]}", 5000)
                speed = int(net.get("speed", "0"))
                self.chain["net", dev] = self.join(nic, f"net {dev}", (speed if speed > 0 else 10000) / 8000)
        for pci in element.findall("pci"):
            if upper is not None and is_broadcom_pair(upper, pci):
                self.descend(pci, chain, None)
                continue
            rate = re.match(r"[\d.]+", pci.get("link_speed", ""))
            bandwidth = LANE.get(float(rate[0]) if rate else 8, 0.75) * (int(pci.get("link_width") or 0) or 16)
            name = pci.get("busid").lower()
            self.descend(pci, self.join(chain, name[:-2] if pci.find("nic") is not None else name, bandwidth), pci)

    def pci(self, source, target, direct):
        """The links between two devices, with their weights, and whether they cross a CPU."""
        up, down = self.chain[source], self.chain[target]
        shared = sum(left == right for left, right in zip(up, down, strict=False))
        if shared > 1 and not direct:
            shared = 1
        stops = up[max(shared - 1, 0) :][::-1] + down[shared:]
        on_intel = shared == 1 and source[0] == "gpu" and self.cpus[up[0]].get("vendor") == "GenuineIntel"
        links = list(zip(stops, stops[1:], strict=False))
        return [(link, 1.2 if on_intel and not link[1].startswith("net") else 1) for link in links], shared <= 1

    def width(self, route):
        return min(self.capacity[link] for link, _ in route)

    def nvlink(self, source, target):
        direct = [((f"gpu {source}", f"gpu {target}"), 1)]
        switched = [((f"gpu {source}", "nvswitch"), 1), (("nvswitch", f"gpu {target}"), 1)]
        best = max(direct, switched, key=self.width)
        return best if source != target and self.width(best) > 0 else None

    def between(self, source, target):
        if source == target:
            return []
        relays = [(self.nvlink(source, relay), self.nvlink(relay, target)) for relay in sorted(self.gpus)]
        relayed = [first + second for first, second in relays if first and second and len(first + second) == 2]
        return (
            self.nvlink(source, target)
            or max(relayed, key=self.width, default=None)
            or self.pci(("gpu", source), ("gpu", target), True)[0]
        )

    def has_gpudirect(self, gpu, port):
        return "0" not in (self.gpus[gpu].get("gdr"), self.ports[port].get("gdr"))

    def outwards(self, gpu, port):
        own, is_far = self.pci(("gpu", gpu), ("net", port), self.has_gpudirect(gpu, port))
        routes = [] if is_far else [own]
        for relay in sorted(self.gpus):
            onwards, is_far = self.pci(("gpu", relay), ("net", port), self.has_gpudirect(relay, port))
            if not is_far and self.nvlink(gpu, relay):
                routes.append(self.nvlink(gpu, relay) + onwards)
        return max(routes, key=self.width, default=own)

    def inwards(self, port, gpu):
        route = self.pci(("net", port), ("gpu", gpu), self.has_gpudirect(gpu, port))[0]
        return route + ([(route[-1][0][::-1], 1 / 8)] if int(self.gpus[gpu].get("sm")) < 80 else [])


def routes_of(machine, channel, is_ring, nodes):
    """Each route of a channel, and how many times its speed it carries."""
    gpus = [int(gpu.get("dev"), 16) for gpu in channel.findall("gpu")]
    ports = [int(net.get("dev"), 16) for net in channel.findall("net")]
    if sorted(dict.fromkeys(gpus)) != sorted(machine.gpus) or len(ports) != (2 if nodes > 1 else 0):
        raise ValueError(f"a channel has GPUs {gpus} and ports {ports}")
    for source, target in zip(gpus, gpus[1:] + (gpus[:1] if is_ring and not ports else []), strict=False):
        yield machine.between(source, target), 1
        if not is_ring:
            yield machine.between(target, source), 1
    if ports:
        times = 2 if nodes > 2 and not is_ring else 1
        yield machine.inwards(ports[0], gpus[0]), times
        yield machine.outwards(gpus[-1] if is_ring else gpus[0], ports[1]), times


def check(topology, graphs, nodes=1):
    """The bandwidth of the rings and of the trees, and a line for each overbooked link."""
    machine = Machine(load(topology))
    totals, faults = {}, []
    for graph in load(graphs).findall("graph"):
        name = {"0": "rings", "1": "trees"}.get(graph.get("id"))
        if name is None:
            continue
        speed = float(graph.get("speedinter" if nodes > 1 else "speedintra"))
        booked = Counter()
        for channel in graph.findall("channel"):
            for route, times in routes_of(machine, channel, name == "rings", nodes):
                for link, weight in route:
                    booked[link] += speed * times * weight
        totals[name] = speed * len(graph.findall("channel"))
        faults += [
            f"{name}: {link[0]} to {link[1]} carries {amount:.4g} of {machine.capacity[link]:.4g} GB/s"
            for link, amount in booked.items()
            if amount > machine.capacity[link] * (1 + 1e-6)
        ]
    return totals, faults


if __name__ == "__main__":
    found, overbooked = check(sys.argv[1], sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 1)
    print(*(f"{name}: {total:.4g} GB/s" for name, total in found.items()), *overbooked, sep="\n")
    sys.exit(1 if overbooked else 0)
