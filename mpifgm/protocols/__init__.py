"""The protocols, as pure state machines. To add one, write its module and list it here."""

from mpifgm.protocols import consensus, dms, fda, fgm, gm, parameter_server, periodic
from mpifgm.protocols.base import Definition

PROTOCOLS: dict[str, Definition] = {
    module.DEFINITION.config.model_fields["name"].default: module.DEFINITION
    for module in (fgm, dms, gm, periodic, parameter_server, fda, consensus)
}
