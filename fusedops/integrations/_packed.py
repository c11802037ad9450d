"""Models that the first release pickled name the classes of their quantizer here."""

from fusedops.nn._pretrained import SavedConfig, Saver

Loader = _GgufLoader = Saver
PackedConfig = SavedConfig
