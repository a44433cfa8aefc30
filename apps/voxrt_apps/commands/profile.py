from voxrt_apps.commands import AddCommand


def register(add_command: AddCommand) -> None: ...
