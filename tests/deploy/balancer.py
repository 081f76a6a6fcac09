"""HAProxy in front of the servers. Like a Service, it checks no health and retries nothing: it is told who is ready."""

import csv
import socket

from tests.support.programs import from_debian

SLOTS = 4
# `connections` balances TCP, as kube-proxy does. The others balance each request, as a gateway does.
LISTENERS = {"http": ("http", ""), "grpc": ("http", "proto h2"), "connections": ("tcp", "")}
COMMON = """
global
  stats socket ipv4@127.0.0.1:{admin} level admin
  nbthread 1
  maxconn 200
defaults
  balance roundrobin
  retries 0
  timeout connect 10m
  timeout client 10m
  timeout server 10m
"""
LISTENER = """
listen {name}
  mode {mode}
  bind {address} {protocol}
  server-template slot 1-{slots} 127.0.0.1:{unused} disabled {protocol}
"""


class Balancer:
    def __init__(self, daemons):
        self._admin = daemons.reserve_port()
        self._slots = {}
        self.addresses = {name: f"127.0.0.1:{daemons.reserve_port()}" for name in LISTENERS}
        config = COMMON.format(admin=self._admin)
        for name, (mode, protocol) in LISTENERS.items():
            where = {"address": self.addresses[name], "unused": daemons.reserve_port()}
            config += LISTENER.format(name=name, mode=mode, protocol=protocol, slots=SLOTS, **where)
        (daemons.folder / "haproxy.cfg").write_text(config)
        libraries = ["liblua5.3-0", "libopentracing1", "libopentracing-c-wrapper0"]
        daemons.start(*from_debian("haproxy", "haproxy", *libraries), "-db", "-f", "haproxy.cfg")
        daemons.wait_until(lambda: self._tell("show info"), "HAProxy is up")

    def _tell(self, command):
        with socket.create_connection(("127.0.0.1", self._admin)) as admin, admin.makefile() as reply:
            admin.sendall(f"{command}\n".encode())
            return reply.read()

    def add(self, server):
        slot = self._slots[server] = f"slot{len(self._slots) + 1}"
        for name in LISTENERS:
            host, port = (server.grpc_address if name == "grpc" else server.http_address).split(":")
            self._tell(f"set server {name}/{slot} addr {host} port {port}; set server {name}/{slot} state ready")

    def remove(self, server):
        """What it has already been sent stays with it."""
        for name in LISTENERS:
            self._tell(f"set server {name}/{self._slots[server]} state drain")

    def in_flight(self, server):
        rows = csv.DictReader(self._tell("show stat").splitlines())
        return sum(int(row["scur"]) for row in rows if row["svname"] == self._slots[server])
