"""The task types. Each package declares its settings in `__init__`, and implements `LoadedTask` in `loaded`."""
