from netapix.cli import main

main(prog_name="netapix")
