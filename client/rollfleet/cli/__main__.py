from rollfleet.cli import app

app(prog_name="rollfleet")
