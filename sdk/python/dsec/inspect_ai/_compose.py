"""Reads the part of a Compose file that dsec can honour, and refuses the rest."""

import math
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import ComposeConfig

from ..errors import InvalidArgument, Unsupported
from ._config import DsecConfig

# These change nothing that a sample can observe here.
_IGNORED = {"init", "tty", "stdin_open", "stop_grace_period", "pull_policy", "mem_reservation"}
_VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?-)([^${}]*))?\}|(\{))")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmg]?)i?b?", re.IGNORECASE)


def load_compose(file: Path) -> ComposeConfig:
    """Unlike Inspect's own parser, take what Docker takes: a version, and numbers where text is meant."""
    try:
        document = yaml.safe_load(file.read_bytes())
        if not isinstance(document, dict) or not isinstance(document.get("services"), dict):
            raise ValueError("it has no services")
        for service in document["services"].values():
            if isinstance(service, dict):
                service |= {key: _text(service[key]) for key in service.keys() & {"mem_limit", "user"}}
                if isinstance(service.get("environment"), dict):
                    service["environment"] = {name: _text(value) for name, value in service["environment"].items()}
        return ComposeConfig.model_validate({k: v for k, v in document.items() if k not in ("version", "name")})
    except (ValueError, yaml.YAMLError) as error:
        raise InvalidArgument(f"{file}: {error}") from None


def _text(value: object) -> object:
    return str(value).lower() if isinstance(value, int | float) else value


def read_compose(compose: ComposeConfig, folder: Path, metadata: Mapping[str, Any]) -> dict[str, DsecConfig]:
    """Return each service's sandbox, the default one first."""
    variables = {
        **os.environ,
        **{f"SAMPLE_METADATA_{k.replace(' ', '_').upper()}": str(v) for k, v in metadata.items()},
    }
    if compose.networks:  # Even unused by name, it can make the default network internal.
        raise Unsupported("dsec does not support a Compose file's networks: use network_mode and expose")
    services = compose.services
    first = next((name for name in services if services[name].x_default), "default")
    if first not in services and len(services) != 1:
        raise InvalidArgument('the Compose file needs a service named "default", or one with x-default: true')
    configs = {}
    for name in sorted(services, key=lambda name: name != first):
        fields = _interpolate(services[name].model_dump(by_alias=True, exclude_none=True), variables)
        try:
            configs[name] = _read_service(fields, folder)
        except (InvalidArgument, Unsupported) as error:
            raise type(error)(f"Compose service {name!r}: {error}") from None
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"Compose service {name!r}: {error}") from None
    return configs


def _read_service(service: dict[str, Any], folder: Path) -> DsecConfig:
    """Take keys out of service as they are understood, so that those left over can be refused."""
    limits = service.get("deploy", {}).get("resources", {}).pop("limits", {})
    mode = service.pop("network_mode", "bridge")
    if mode not in ("bridge", "none"):
        raise Unsupported(f"dsec has no network_mode {mode!r}")
    entrypoint, command = _argv(service.pop("entrypoint", None)), _argv(service.pop("command", None))
    fields = {
        "image": service.pop("image", None),
        "user": service.pop("user", None),
        "workdir": service.pop("working_dir", None),
        "cpus": service.pop("cpus", limits.get("cpus")),
        "memory_mb": _megabytes(service.pop("mem_limit", limits.get("memory"))),
        "max_procs": service.pop("pids_limit", None),
        "env": _environment(service.pop("environment", {})),
        "expose": [str(port).removesuffix("/tcp") for port in service.pop("expose", [])],
        "network": ["internet"] if mode == "bridge" else [],
        "entrypoint": entrypoint,
    }
    if (build := service.pop("build", None)) is not None:
        build = {"context": build} if isinstance(build, str) else build
        context = folder / build.get("context", ".")
        fields |= {"context": str(context), "dockerfile": str(context / build.get("dockerfile", "Dockerfile"))}
    elif not fields["image"]:
        raise InvalidArgument("it has neither image nor build")
    if service.pop("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
        raise Unsupported("dsec has no devices to reserve")
    if unknown := sorted(key for key in service.keys() - _IGNORED if not key.startswith("x-")):
        raise Unsupported(f"dsec does not support {', '.join(unknown)}")
    given = {key: value for key, value in fields.items() if value is not None}
    # As in Docker, a new entrypoint also drops the image's command.
    given["command"] = [] if command is None and entrypoint is not None else command
    return DsecConfig.model_validate(given | service.get("x-dsec", {}))


def _argv(value: list[str] | str | None) -> list[str] | None:
    return shlex.split(value) if isinstance(value, str) else value


def _megabytes(size: str | None) -> int | None:
    if size is None:
        return None
    if not (match := _SIZE.fullmatch(size)):
        raise InvalidArgument(f"{size!r} is not a size such as 512m or 2gb")
    return math.ceil(float(match[1]) * (1 << 10 * " kmg".index(match[2].lower() or " ")) / (1 << 20))


def _environment(given: list[str] | dict[str, str | None]) -> dict[str, str]:
    if isinstance(given, list):
        given = {name: value if sign else None for name, sign, value in (item.partition("=") for item in given)}
    values = {name: os.environ.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in values.items() if value is not None}


def _interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    def expand(match: re.Match[str]) -> str:
        bare, braced, operator, default, other = match.groups()
        if other:
            raise Unsupported(f"in {value!r}, dsec expands only $A, ${{A}}, ${{A-default}} and ${{A:-default}}")
        if not (bare or braced):
            return "$"
        found = variables.get(bare or braced)
        return (default or "") if found is None or (operator == ":-" and not found) else found

    if isinstance(value, dict):
        return {key: _interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolate(item, variables) for item in value]
    return _VARIABLE.sub(expand, value) if isinstance(value, str) else value
