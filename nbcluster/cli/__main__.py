from nbcluster.cli import main

main(prog_name="nbcluster")
